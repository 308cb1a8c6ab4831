"""A cluster's Pulumi stack, and keeping the cloud in step with what it records."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import tenacity
from msgspec.structs import replace

from muster.engine.apply import checkpoints
from muster.engine.events import Progress, Report
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.machine_settings import edit_shape
from muster.engine.state.model import ClusterState, Machine
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import Diagnostic, error, failure, listed
from muster.schemas.machine_settings import Edit
from muster.stacks.errors import BUSY_TIMEOUT, CloudError, busy_pause
from muster.stacks.machines import LiveMachine, Resource, Site, is_machine_key, leftovers
from muster.stacks.provider import Backend, Program
from muster.stacks.pulumi.checkpoint import RecordedResource
from muster.stacks.pulumi.driver import Driver, PulumiFailed, Step

T = TypeVar("T")

_DONE = {"create": "created", "update": "updated", "delete": "deleted"}
_TRANSIENT_TRIES = 5
_WORST_FIRST = ("permanent", "quota", "capacity", "transient", "busy")
_SURPRISE_FIX = "Repair it with --refresh, undo it by hand, or consent with --replace ADDRESS."


@dataclass
class Stack:
    transaction: Transaction
    backend: Backend
    driver: Driver
    public_key: str
    reveal: Edit
    report: Report
    pause: Callable[[float], None]
    needs_refresh: bool = False
    actions: dict[str, str] = field(default_factory=dict)  # the plan's, by address
    unfinished: frozenset[str] = frozenset()  # the addresses that an earlier apply left half changed
    _has_failed: bool = False  # the last `up`
    _made: set[str] = field(default_factory=set)
    _warned: set[Diagnostic] = field(default_factory=set)

    def preflight(
        self, state: ClusterState, machines: tuple[Machine, ...], resources: tuple[Resource, ...]
    ) -> list[Site]:
        def warn(diagnostic: Diagnostic) -> None:
            if diagnostic not in self._warned:
                self._warned.add(diagnostic)
                self.report(diagnostic)

        return self.backend.prepare(state.blueprint(machines, resources, self.public_key), warn)

    def complete(self, machines: tuple[Machine, ...], resources: tuple[Resource, ...]) -> bool:
        """Does what Pulumi cannot, and says whether that has made its checkpoint stale.

        Data goes only with a resource that state had as losing it, which is what the plan showed.
        """
        state, kept = self.transaction.state, {resource.name for resource in resources}
        discarded = [old for old in state.resources if old.name not in kept and old.on_delete == "lose_data"]
        blueprint = state.blueprint(machines, resources, self.public_key)
        half_changed = {machine.key for machine in machines if machine.address(state.name) in self.unfinished}
        self.transaction.confirm()
        return self.backend.complete(replace(blueprint, repairs=blueprint.repairs | half_changed), discarded)

    def tear_down(self, *, keep_data: bool = False) -> None:
        """Removes all that carries the lineage, whether or not it was recorded."""
        self.up((), ())
        self.transaction.update(machines=())
        self._remove_unrecorded(set())
        if not keep_data:
            self.complete((), ())
        self.transaction.update(in_progress={})

    def up(self, machines: tuple[Machine, ...], resources: tuple[Resource, ...]) -> None:
        """Raises CloudError. A transient or busy one is first tried again in place."""
        self._retrying(lambda: self._while_busy(lambda: self._up_once(machines, resources)), self.remove_strays)

    def _recover(self) -> set[str]:
        """Deletes half-made machines, and has Pulumi forget all that is half made, so that it is made anew."""
        half_made = self._half_made()
        if machines := [LiveMachine(r.name, r.id, "running", ()) for r in half_made if is_machine_key(r.name)]:
            self.remove(machines)  # by id, since listings may not show them yet
        self.transaction.confirm()
        return self._retrying(lambda: self.driver.recover({resource.urn for resource in half_made}), lambda: None)

    def _half_made(self) -> list[RecordedResource]:
        in_use = self.transaction.state.identity.machines
        return [resource for resource in checkpoints.read(self.transaction).half_made if resource.id not in in_use]

    def _retrying(self, action: Callable[[], T], tidy: Callable[[], object]) -> T:
        def announce(call: tenacity.RetryCallState) -> None:
            problem = call.outcome.exception() if call.outcome else None
            assert isinstance(problem, CloudError)
            self.say(f"{problem.diagnostics[0].summary}: trying again")

        made_before = len(self._made)

        def has_tried_enough(call: tenacity.RetryCallState) -> bool:
            """A cloud that throttles lets a large cluster through a few machines at a time."""
            return call.attempt_number >= _TRANSIENT_TRIES + len(self._made) - made_before

        def pause_and_tidy(seconds: float) -> None:
            self.pause(seconds)
            tidy()

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, CloudError) and e.kind == "transient"),
            stop=has_tried_enough,
            wait=tenacity.wait_exponential(multiplier=2, max=60) + tenacity.wait_random(0, 1),
            sleep=pause_and_tidy,
            before_sleep=announce,
            reraise=True,
        )(action)

    def _while_busy(self, action: Callable[[], None]) -> None:
        tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda e: isinstance(e, CloudError) and e.kind == "busy"),
            stop=tenacity.stop_after_delay(BUSY_TIMEOUT),
            wait=lambda call: busy_pause(call.attempt_number),
            sleep=self.pause,
            before_sleep=lambda _: self.say("a machine is in the middle of an operation, so waiting"),
            reraise=True,
        )(action)

    def check_preview(self, machines: tuple[Machine, ...], resources: tuple[Resource, ...]) -> None:
        """Pulumi may touch an existing machine only as the plan said."""
        if surprises := self._surprises(machines, resources):
            detail = f"Pulumi would {listed(surprises)}, which the plan did not show. Nothing was changed."
            raise failure("Pulumi disagrees with the plan", detail, _SURPRISE_FIX)

    def _surprises(self, machines: tuple[Machine, ...], resources: tuple[Resource, ...]) -> list[str]:
        state = self.transaction.state
        program = self._program(machines, resources)
        existing = {machine.key: machine.address(state.name) for machine in state.machines if machine.id}
        surprises = []

        def preview() -> list[Step]:
            return self.driver.preview(program, refresh=self.needs_refresh) if program else []

        try:
            steps = self._retrying(preview, self._recover)
        except PulumiFailed as problem:
            raise self._classified(problem) from None
        for step in steps:
            if address := existing.get(step.name):
                action = self.actions.get(address)
                if not action or step.operation != ("delete" if action in ("delete", "replace") else "update"):
                    surprises.append(f"{step.operation} {address}" + f" ({listed(step.fields)})" * bool(step.fields))
        return surprises

    def remove_strays(self) -> None:
        """Removes what the cloud made and Pulumi never heard back about."""
        self._remove_unrecorded(self._recover())

    def _remove_unrecorded(self, recorded: set[str]) -> None:
        state = self.transaction.state
        live = self.backend.observe(state.identity)
        strays = leftovers(state.identity, live) if state.machines else live  # a cluster's end takes all its tags
        self.remove([machine for machine in strays if machine.id not in recorded])
        self.backend.sweep(state.identity, recorded)

    def remove(self, machines: Sequence[LiveMachine]) -> None:
        """Never without the lock: what looks unrecorded may then be the next holder's new machines."""
        self.transaction.confirm()
        self.backend.remove(self.transaction.state.identity, machines)

    def say(self, detail: str) -> None:
        self.report(Progress(self.transaction.name, None, "machines", "started", detail))

    def _prepare_retry(self, machines: tuple[Machine, ...], resources: tuple[Resource, ...]) -> None:
        """Takes in what a failed `up` left, and stops if going on from there would touch a machine unasked."""
        if self._half_made():
            self.remove_strays()
        state = self.transaction.state
        if not any(machine.id for machine in machines):
            return
        # A plugin stops a machine to change it, and starts it again only if all goes well.
        seen = with_live_machines(state, self.backend.observe(state.identity)).machines
        pairs = zip(state.machines, seen, strict=True)  # one that has gone keeps its id, so that remaking it is noticed
        self.transaction.update(machines=tuple(now if now.id else before for before, now in pairs))
        if (self.needs_refresh or self.driver.has_failed_steps) and (surprises := self._surprises(machines, resources)):
            detail = f"To try again, Pulumi would {listed(surprises)}, which the plan did not show."
            raise CloudError("permanent", error("Pulumi disagrees with the plan", detail, _SURPRISE_FIX))

    def _up_once(self, machines: tuple[Machine, ...], resources: tuple[Resource, ...]) -> None:
        if self._has_failed:
            self._prepare_retry(machines, resources)
        state = self.transaction.state
        addresses = {machine.key: machine.address(state.name) for machine in (*state.machines, *machines)}

        def on_done(step: Step) -> None:
            if step.operation == "create" and step.name in addresses:
                self._made.add(step.name)
            if step.operation in _DONE and "/" not in step.name:
                self.say(f"{addresses.get(step.name, f'{state.name}.{step.name}')} {_DONE[step.operation]}")

        if program := self._program(machines, resources):
            self._has_failed = True
            try:
                self.driver.up(program, on_done, refresh=self.needs_refresh)
            except PulumiFailed as problem:
                raise self._classified(problem) from None
            checkpoints.flush(self.transaction)
        self.needs_refresh = self._has_failed = False

    def _program(self, machines: tuple[Machine, ...], resources: tuple[Resource, ...]) -> Program | None:
        """The machines get their settings as they were typed."""
        blueprint = self.transaction.state.blueprint(machines, resources, self.public_key)
        wanted = tuple(replace(machine, shape=edit_shape(machine.shape, self.reveal)) for machine in blueprint.machines)
        return self.backend.program(replace(blueprint, machines=wanted))

    def _classified(self, problem: PulumiFailed) -> CloudError:
        found = [self.backend.classify(message) for message in problem.messages]
        return min(found, key=lambda error: _WORST_FIRST.index(error.kind))
