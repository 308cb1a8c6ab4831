"""The engine's side of a provisioner's Operation: what state says of the machines before and after they change."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from muster.engine.events import Progress, Report
from muster.engine.plans import ClusterPlan
from muster.engine.state.blueprints import blueprint_of, wanted_machines
from muster.engine.state.keys import create_keys, read_keys
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.machine_settings import edit_shape
from muster.engine.state.model import Machine
from muster.engine.state.store import key_of
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import Diagnostic, failure, listed
from muster.stacks import retry
from muster.stacks.errors import SETTLING_PAUSES, Interrupted
from muster.stacks.machines import Blueprint, Deviation, LiveMachine, Resource, Shape, WantedMachine, leftovers
from muster.stacks.operation import CheckpointFolder, Operation, Record
from muster.stacks.provider import Provisioner


class _CheckpointFolder(CheckpointFolder):
    def __init__(self, transaction: Transaction) -> None:
        self._transaction, self._blobs = transaction, transaction.store.blobs
        self._key = key_of(transaction.name, "pulumi")
        self.url, self.location = self._blobs.pulumi_url(self._key), self._blobs.describe(self._key)
        self.path = None if self._blobs.bucket else Path(self.location)

    def read(self, item: str) -> bytes | None:
        return self._blobs.read(f"{self._key}/{item}")

    def children(self, item: str) -> list[str]:
        return self._blobs.children(f"{self._key}/{item}")

    def write(self, item: str, content: bytes | None) -> None:
        self._transaction.put(f"pulumi/{item}", content)


class ApplyOperation(Operation):
    """One plan's changes to the infrastructure. A new cluster gets its keys here."""

    def __init__(
        self,
        plan: ClusterPlan,
        transaction: Transaction,
        report: Report,
        setting_values: Mapping[str, str],
        deviations: Sequence[Deviation],
        wind_down: Callable[[], None],
    ) -> None:
        self.plan, self.transaction, self.wind_down, self._report = plan, transaction, wind_down, report
        if transaction.current:
            self._keys = read_keys(transaction.store, plan.name)
        else:
            transaction.clear_leftovers()
            self._keys = create_keys(transaction, setting_values)
        self.actions = {change.address: change.action for change in plan.changes}
        self.planned = wanted_machines(plan.machines)
        self.deviations = deviations if transaction.current and transaction.state.established else ()
        self.checkpoints = _CheckpointFolder(transaction)
        self.passphrase = self._keys.pulumi_passphrase
        self._checkpoint_is_stale = False
        self._warned: set[Diagnostic] = set()
        self._closed, self._callbacks = threading.Event(), list[Callable[[], None]]()

    def close(self) -> None:
        """Ends the provisioner's work. Any thread may call it, and more than once."""
        self._closed.set()
        with contextlib.ExitStack() as cleanup:
            for callback in self._callbacks:
                cleanup.callback(callback)

    def on_close(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self._closed.is_set():
            callback()

    def pause(self, seconds: float) -> None:
        if retry.sleep(seconds, self._closed):
            raise Interrupted

    def progress(self, detail: str) -> None:
        self._report(Progress(self.plan.name, None, "machines", "started", detail))

    def warn(self, diagnostic: Diagnostic) -> None:
        """Reports a preflight's warning once, however many preflights give it."""
        if diagnostic not in self._warned:
            self._warned.add(diagnostic)
            self._report(diagnostic)

    def confirm_lock(self) -> None:
        self.transaction.confirm()

    def reveal(self, shape: Shape) -> Shape:
        return edit_shape(shape, self._keys.reveal)

    @property
    def is_new(self) -> bool:
        return not self.transaction.current

    def record(self) -> Record:
        state = self.transaction.state
        machines, in_progress = wanted_machines(state.machines), frozenset(state.in_progress)
        return Record(
            state.identity, machines, state.resources, in_progress, state.established, state.checkpoint_is_stale
        )

    def blueprint(self, machines: Sequence[Machine | WantedMachine], resources: tuple[Resource, ...]) -> Blueprint:
        return blueprint_of(self.transaction.state, machines, resources, self.deviations, self.public_key)

    @property
    def public_key(self) -> str:
        return self._keys.client.public

    def store_intent(self, machines: tuple[Machine, ...]) -> None:
        """Lists the new machines, without ids. Those that go or change stay as they are until the result is stored."""
        state = self.transaction.state
        existing = {(m.group, m.index): m for m in state.machines if m.id}
        planned = {(m.group, m.index): m for m in machines}
        order = dict.fromkeys([*((m.group, m.index) for m in state.machines), *planned])
        intent = replace(
            state,
            machines=tuple(machine for slot in order if (machine := existing.get(slot) or planned.get(slot))),
            in_progress={change.address: change.type for change in self.plan.changes if change.is_infrastructure},
            generation=max([state.generation, *(machine.generation for machine in machines)]),
        )
        self.transaction.save(intent)

    def store_intent_early(self) -> None:
        self.wind_down()
        self.store_intent(self.plan.machines)

    def store_live(self, live: Sequence[LiveMachine]) -> None:
        state = self.transaction.state
        pairs = zip(state.machines, with_live_machines(state, live).machines, strict=True)
        self.transaction.save(replace(state, machines=tuple(now if now.id else before for before, now in pairs)))

    def store_no_machines(self) -> None:
        state = self.transaction.state
        self.transaction.save(replace(state, machines=(), job=None if self.plan.mode == "destroy" else state.job))

    def mark_checkpoint_stale(self) -> None:
        self._checkpoint_is_stale = True

    def store_result(self, provisioner: Provisioner, machines: tuple[Machine, ...]) -> None:
        """Stores what the cloud has, whatever `converge` did. A planned change that did not happen is an error."""
        state, cluster = self.transaction.state, self.transaction.state.identity
        for seconds in SETTLING_PAUSES:
            self.pause(seconds)
            live = provisioner.observe(cluster)
            duplicates = provisioner.duplicates(live, self)
            whole = [machine for machine in live if machine.id not in duplicates]
            done = with_live_machines(replace(state, machines=machines), whole, adopt=True)
            pairs = zip(done.machines, machines, strict=True)
            wrong = [found.address(state.name) for found, planned in pairs if not self._is_as_planned(found, planned)]
            if not wrong:
                break
        keys = {machine.key for machine in machines}
        ours = [*leftovers(cluster, live), *(machine for machine in live if machine.id in cluster.machines)]
        self.confirm_lock()
        provisioner.remove(cluster, [m for m in ours if m.key not in keys or m.id in duplicates])
        host_keys = {member.id: member.host.host_key for member in state.members}
        done = done.with_hosts({m.id: replace(m.host, host_key=host_keys.get(m.id)) for m in done.members})
        # What was uploaded went with its bucket.
        emptied = [off.value for off in self.deviations if off.kind == "bucket_gone"]
        result = replace(
            done,
            uploaded={url: hashed for url, hashed in state.uploaded.items() if url.split("/")[2] not in emptied},
            resources=self.plan.resources,
            in_progress=dict.fromkeys(wrong, "node"),
            checkpoint_is_stale=self._checkpoint_is_stale,
            established=True,
        )
        self.transaction.save(result)
        if wrong:
            detail = f"The cloud reported no error, but {listed(wrong)} is not as planned."
            raise failure("A planned change did not happen", detail, "Run the command again.")

    def _is_as_planned(self, found: Machine, planned: Machine) -> bool:
        if found.id is None:
            return self.plan.mode != "apply"
        has_addresses = all(host.endpoint for host in found.hosts)
        return found.power == planned.power and (found.power == "stopped" or bool(found.pending) or has_addresses)
