"""Checks that the cloud has what a plan changed, whatever Pulumi says."""

from collections.abc import Callable

from msgspec.structs import replace

from muster.engine.plan.model import ClusterPlan
from muster.engine.state.model import ClusterState, Machine
from muster.schemas.diagnostics import error
from muster.stacks.errors import CloudError
from muster.stacks.machines import Deviation, Resource
from muster.stacks.provider import Backend

SETTLING_PAUSES = (0, 1, 2, 4, 8, 15)
"""Seconds before each look. A cloud's listings may lag behind its own answers."""


class Verification:
    """Made before the change, so that drift which the plan leaves alone is known, and is no failure.

    Which machines exist, and their power, is checked when the result is stored.
    """

    def __init__(self, plan: ClusterPlan, state: ClusterState, backend: Backend) -> None:
        self._plan, self._backend = plan, backend
        self._addresses = _addresses_to_check(plan, state)
        self._earlier: set[Deviation] = set()
        if self._addresses and state.established:
            found = self._deviations(state, state.machines, state.resources)
            self._earlier = {off for off in found if not _is_to_be_repaired(off, state)}

    def check(self, state: ClusterState, pause: Callable[[float], None]) -> None:
        """Raises CloudError unless the cloud comes to agree."""
        if not self._addresses:
            return
        for seconds in SETTLING_PAUSES:
            pause(seconds)
            try:
                found = self._deviations(state, self._plan.machines, self._plan.resources)
            except CloudError as problem:
                if problem.kind != "transient" or seconds == SETTLING_PAUSES[-1]:
                    raise
                continue  # a throttled look must not cost the new machines
            missed = [off for off in found if off not in self._earlier and not self._is_someone_elses(off)]
            if not missed:
                return
        details = (f"Pulumi finished, but {off.subject} has {off.actual} in place of {off.expected}." for off in missed)
        fix = "Run the command again."
        raise CloudError("permanent", *(error("A planned change did not happen", detail, fix) for detail in details))

    def _is_someone_elses(self, off: Deviation) -> bool:
        """An account's own tools may add rules to a new firewall."""
        is_new = any(change.address == off.subject and change.action == "create" for change in self._plan.changes)
        return is_new and off.kind == "rule_added"

    def _deviations(
        self, state: ClusterState, machines: tuple[Machine, ...], resources: tuple[Resource, ...]
    ) -> list[Deviation]:
        """Each subject is an address."""
        existing = tuple(machine for machine in machines if machine.id and not machine.fault)
        addresses = {machine.key: machine.address(state.name) for machine in existing}
        inspects_route = f"{state.name}.network" in self._addresses
        found = self._backend.inspect(replace(state.blueprint(existing, resources), inspects_route=inspects_route))
        named = (replace(off, subject=addresses.get(off.subject, f"{state.name}.{off.subject}")) for off in found)
        return [off for off in named if off.subject in self._addresses]


def _addresses_to_check(plan: ClusterPlan, state: ClusterState) -> set[str]:
    """Firewalls, machines that change in place, and repairs. Starting and stopping alone need no further look."""
    shapes = {machine.id: machine.shape for machine in state.machines}
    reshaped = {m.address(plan.name) for m in plan.machines if m.id and m.shape != shapes.get(m.id)}
    firewalls = {change.address for change in plan.changes if change.type == "firewall"}
    drifted = {off.subject for off in state.deviations}
    unfinished = set(state.in_progress) if state.established else set()
    return reshaped | firewalls | drifted | unfinished


def _is_to_be_repaired(off: Deviation, state: ClusterState) -> bool:
    if any((known.subject, known.kind) == (off.subject, off.kind) for known in state.deviations):
        return not off.advice
    # An unfinished apply may have made half of a change that the spec has since taken back.
    return off.subject in state.in_progress and off.kind in ("rule_removed", "resized", "retagged") and not off.advice
