"""One apply's work with Pulumi: recovering from the last one, converging, and destroying."""

from msgspec.structs import replace

from muster.schemas.diagnostics import error, failure, listed
from muster.stacks.errors import CloudError
from muster.stacks.machines import Blueprint, Resource, WantedMachine
from muster.stacks.operation import Operation
from muster.stacks.pulumi import checkpoint_files
from muster.stacks.pulumi.backend import Backend
from muster.stacks.pulumi.driver import Driver
from muster.stacks.pulumi.stack import Stack
from muster.stacks.pulumi.verification import Verification


class Update:
    """Its public methods are those of Provisioner, which says when each is called."""

    def __init__(self, backend: Backend, operation: Operation) -> None:
        self.operation, self._backend = operation, backend
        driver = Driver(operation.checkpoints.url, operation.passphrase, is_new=operation.is_new)
        operation.on_close(driver.close)
        self.stack = Stack(backend, operation, driver)
        self._verification: Verification | None = None
        self._deletes_first = False
        self._has_failed = False

    def recover(self) -> None:
        """Cleans up after an unfinished apply, and after a checkpoint that was damaged or overwritten."""
        if self.operation.is_new:
            return
        record = self.operation.record()
        self.stack.unfinished = record.in_progress
        is_suspect = checkpoint_files.restore(self.operation.checkpoints, record)
        checkpoint = checkpoint_files.read(self.operation.checkpoints)
        if unrecorded := checkpoint.lacks(record.cluster.machines):
            self._remove_unrecorded(unrecorded)
        is_unfinished = bool(is_suspect or record.in_progress or checkpoint.unfinished)
        self.stack.needs_refresh = is_unfinished or record.checkpoint_is_stale
        if is_unfinished:
            self.stack.remove_strays()

    def _remove_unrecorded(self, ids: set[str]) -> None:
        """Deletes machines that no checkpoint knows, if the plan does. Pulumi would make a kept one a second time."""
        cluster, folder = self.operation.record().cluster, self.operation.checkpoints.location
        if kept := [cluster.address(machine.key) for machine in self.operation.planned if machine.id in ids]:
            detail = f"Neither it nor any copy of it knows {listed(kept)}. Nothing was changed."
            fix = f"Restore {folder} from a backup, consent with --replace ADDRESS, or destroy the cluster."
            raise failure("Pulumi's checkpoint is lost", detail, fix)
        self.operation.store_intent_early()
        self.stack.remove([machine for machine in self._backend.observe(cluster) if machine.id in ids])

    def check(self, blueprint: Blueprint) -> None:
        """Notes how things stand before the change, and checks Pulumi's preview against the plan."""
        record = self.operation.record()
        if not self._verification:  # a later try would take the first one's work for drift
            self._verification = Verification(self._backend, self.operation, record if record.established else None)
        replaces = "replace" in self.operation.actions.values()
        self._deletes_first = bool(record.machines and (record.in_progress or replaces))
        if record.cluster.machines:
            self.stack.check_preview(blueprint.machines, blueprint.resources)

    def converge(self, blueprint: Blueprint) -> None:
        assert self._verification, "check comes first"
        wanted, resources = blueprint.machines, blueprint.resources
        kept = tuple(machine for machine in wanted if machine.id)
        self._has_failed = True
        self._clear_drift(kept, resources)
        if kept != wanted and self._deletes_first:
            self.stack.up(kept, resources)  # the old machines' quota may be all there is
        self.stack.up(wanted, resources)
        checkpoint_is_stale = self.stack.complete(wanted, resources)
        self._verification.check(wanted, resources)
        self._has_failed = False
        if checkpoint_is_stale:
            self.operation.mark_checkpoint_stale()

    def _clear_drift(self, kept: tuple[WantedMachine, ...], resources: tuple[Resource, ...]) -> None:
        """Removes strays, and stops the machines that are not ready, so that the next `up` starts them afresh."""
        operation, cluster = self.operation, self.operation.record().cluster
        if strays := {off.value for off in operation.deviations if off.kind == "stray"}:
            self.stack.remove([machine for machine in self._backend.observe(cluster) if machine.id in strays])
        unready = {off.subject for off in operation.deviations if off.kind == "not_ready"}
        if restarting := {address for address in unready if operation.actions.get(address) == "restart"}:
            halted = tuple(replace(m, power="stopped") if cluster.address(m.key) in restarting else m for m in kept)
            self.stack.up(halted, resources)
            self.stack.complete(halted, resources)
            operation.store_live(self._backend.observe(cluster))

    def destroy(self, *, keep_data: bool) -> None:
        if self._has_failed:
            self.stack.remove_strays()  # first, or one would hold on to the firewall while it bills
        record = self.operation.record()
        is_final = not self.operation.planned
        if is_final and (obstacles := self._backend.obstacles(record.cluster)):
            self.stack.up((), record.resources)
            self.operation.store_no_machines()
            detail = f"The machines are gone, but {listed(obstacles)}. muster's state keeps what is left."
            fix = "Free it, and run `muster destroy` again."
            raise CloudError("permanent", error("Something else holds the network", detail, fix))
        self.stack.tear_down(keep_data=keep_data)
        self._verification = Verification(self._backend, self.operation, None)
        self._has_failed = False
