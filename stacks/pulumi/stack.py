"""A cluster's Pulumi stack: running it with retries, and keeping the cloud in step with what it records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from muster.schemas.diagnostics import error, failure, listed
from muster.stacks.errors import BUSY_TIMEOUT, CloudError, busy_pause
from muster.stacks.machines import LiveMachine, Resource, WantedMachine, is_machine_key, leftovers
from muster.stacks.operation import Operation
from muster.stacks.pulumi import checkpoint_files
from muster.stacks.pulumi.backend import Backend, Program
from muster.stacks.pulumi.checkpoint import RecordedResource
from muster.stacks.pulumi.driver import Driver, PulumiFailed, Step
from muster.stacks.retry import Retry, exponential

T = TypeVar("T")
Machines = tuple[WantedMachine, ...]

_DONE = {"create": "created", "update": "updated", "delete": "deleted"}
_TRANSIENT_TRIES = 5
_WORST_FIRST = ("permanent", "quota", "capacity", "transient", "busy")
_SURPRISE_FIX = "Repair it with --refresh, undo it by hand, or consent with --replace ADDRESS."


@dataclass
class Stack:
    backend: Backend
    operation: Operation
    driver: Driver
    needs_refresh: bool = False
    unfinished: frozenset[str] = frozenset()  # the addresses that an earlier apply left half changed
    _has_failed: bool = False  # the last `up`
    _made: set[str] = field(default_factory=set)

    def check_preview(self, machines: Machines, resources: tuple[Resource, ...]) -> None:
        """Raises if Pulumi would touch an existing machine other than as the plan said."""
        if surprises := self._surprises(machines, resources):
            detail = f"Pulumi would {listed(surprises)}, which the plan did not show. Nothing was changed."
            raise failure("Pulumi disagrees with the plan", detail, _SURPRISE_FIX)

    def up(self, machines: Machines, resources: tuple[Resource, ...]) -> None:
        """Runs the program. Raises CloudError, though a transient or busy one is first tried again in place."""
        while_busy = Retry(
            CloudError,
            busy_pause,
            when=lambda problem: problem.kind == "busy",
            timeout=BUSY_TIMEOUT,
            before_wait=lambda *_: self.operation.progress("a machine is in the middle of an operation, so waiting"),
            sleep=self.operation.pause,
        )
        self._retrying(lambda: while_busy(self._up_once, machines, resources), self.remove_strays)

    def complete(self, machines: Machines, resources: tuple[Resource, ...]) -> bool:
        """Does what Pulumi cannot, and says whether that has made its checkpoint stale.

        Data goes only with a resource that state had as losing it, which is what the plan showed.
        """
        record, kept = self.operation.record(), {resource.name for resource in resources}
        discarded = [old for old in record.resources if old.name not in kept and old.on_delete == "lose_data"]
        blueprint = self.operation.blueprint(machines, resources)
        half_changed = {machine.key for machine in machines if record.cluster.address(machine.key) in self.unfinished}
        self.operation.confirm_lock()
        return self.backend.complete(replace(blueprint, repairs=blueprint.repairs | half_changed), discarded)

    def tear_down(self, *, keep_data: bool) -> None:
        """Removes all that carries the lineage, whether or not it was recorded."""
        self.up((), ())
        self.operation.store_no_machines()
        self._remove_unrecorded(set())
        if not keep_data:
            self.complete((), ())

    def remove_strays(self) -> None:
        """Removes what the cloud made and Pulumi never heard back about."""
        self._remove_unrecorded(self._recover())

    def remove(self, machines: Sequence[LiveMachine]) -> None:
        """Deletes machines, but never without the lock: what looks unrecorded may then be the next holder's."""
        self.operation.confirm_lock()
        self.backend.delete_machines(self.operation.record().cluster, machines)

    def _remove_unrecorded(self, recorded: set[str]) -> None:
        record = self.operation.record()
        live = self.backend.observe(record.cluster)
        strays = leftovers(record.cluster, live) if record.machines else live  # a cluster's end takes all its tags
        self.remove([machine for machine in strays if machine.id not in recorded])
        self.backend.sweep(record.cluster, recorded)

    def _recover(self) -> set[str]:
        """Deletes half-made machines, and has Pulumi forget all that is half made, so that it is made anew."""
        half_made = self._half_made()
        if machines := [LiveMachine(r.name, r.id, "running", ()) for r in half_made if is_machine_key(r.name)]:
            self.remove(machines)  # by id, since listings may not show them yet
        self.operation.confirm_lock()
        return self._retrying(lambda: self.driver.recover({resource.urn for resource in half_made}), lambda: None)

    def _half_made(self) -> list[RecordedResource]:
        in_use, checkpoint = self.operation.record().cluster.machines, checkpoint_files.read(self.operation.checkpoints)
        return [resource for resource in checkpoint.half_made if resource.id not in in_use]

    def _retrying(self, action: Callable[[], T], clean_up: Callable[[], object]) -> T:
        """Retries transient errors. Each machine made earns a try, since a throttling cloud lets a few through."""
        made_before = len(self._made)

        def pause_and_clean_up(seconds: float) -> None:
            self.operation.pause(seconds)
            clean_up()

        return Retry(
            CloudError,
            exponential(2, 60, jitter=1),
            when=lambda problem: problem.kind == "transient",
            tries=lambda _: _TRANSIENT_TRIES + len(self._made) - made_before,
            before_wait=lambda problem, _: self.operation.progress(f"{problem.diagnostics[0].summary}: trying again"),
            sleep=pause_and_clean_up,
        )(action)

    def _surprises(self, machines: Machines, resources: tuple[Resource, ...]) -> list[str]:
        cluster, program = self.operation.record().cluster, self._program(machines, resources)
        try:
            steps = self._retrying(lambda: self.driver.preview(program, refresh=self.needs_refresh), self._recover)
        except PulumiFailed as problem:
            raise self._classified(problem) from None
        existing, surprises = set(cluster.machines.values()), []
        for step in (step for step in steps if step.name in existing):
            address = cluster.address(step.name)
            action = self.operation.actions.get(address)
            if not action or step.operation != ("delete" if action in ("delete", "replace") else "update"):
                fields = f" ({listed(step.fields)})" if step.fields else ""
                surprises.append(f"{step.operation} {address}{fields}")
        return surprises

    def _prepare_retry(self, machines: Machines, resources: tuple[Resource, ...]) -> None:
        """Takes in what a failed `up` left, and stops if going on from there would touch a machine unasked."""
        if self._half_made():
            self.remove_strays()
        if not any(machine.id for machine in machines):
            return
        # A plugin stops a machine to change it, and starts it again only if all goes well.
        self.operation.store_live(self.backend.observe(self.operation.record().cluster))
        if (self.needs_refresh or self.driver.has_failed_steps) and (surprises := self._surprises(machines, resources)):
            detail = f"To try again, Pulumi would {listed(surprises)}, which the plan did not show."
            raise CloudError("permanent", error("Pulumi disagrees with the plan", detail, _SURPRISE_FIX))

    def _up_once(self, machines: Machines, resources: tuple[Resource, ...]) -> None:
        if self._has_failed:
            self._prepare_retry(machines, resources)
        cluster = self.operation.record().cluster

        def on_done(step: Step) -> None:
            if step.operation == "create" and is_machine_key(step.name):
                self._made.add(step.name)
            if step.operation in _DONE and "/" not in step.name:
                self.operation.progress(f"{cluster.address(step.name)} {_DONE[step.operation]}")

        program = self._program(machines, resources)
        self._has_failed = True
        try:
            self.driver.up(program, on_done, refresh=self.needs_refresh)
        except PulumiFailed as problem:
            raise self._classified(problem) from None
        checkpoint_files.flush(self.operation.checkpoints.path)
        self.needs_refresh = self._has_failed = False

    def _program(self, machines: Machines, resources: tuple[Resource, ...]) -> Program:
        """Returns the program, whose machines get their settings as they were typed."""
        blueprint = self.operation.blueprint(machines, resources)
        wanted = tuple(replace(machine, shape=self.operation.reveal(machine.shape)) for machine in blueprint.machines)
        return self.backend.program(replace(blueprint, machines=wanted))

    def _classified(self, problem: PulumiFailed) -> CloudError:
        found = [self.backend.classify(message) for message in problem.messages]
        return min(found, key=lambda error: _WORST_FIRST.index(error.kind))
