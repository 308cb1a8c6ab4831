"""Checks that the cloud has what a plan changed, whatever Pulumi says."""

from msgspec.structs import replace

from muster.schemas.diagnostics import error
from muster.stacks.errors import SETTLING_PAUSES, CloudError
from muster.stacks.machines import Deviation, Resource, WantedMachine
from muster.stacks.operation import Operation, Record
from muster.stacks.provider import Provisioner


class Verification:
    """Made before the change, so that drift which the plan leaves alone is known, and is no failure.

    `before` is None where nothing exists yet. The engine checks which machines exist, and their power.
    """

    def __init__(self, provisioner: Provisioner, operation: Operation, before: Record | None) -> None:
        self._provisioner, self._operation = provisioner, operation
        self._addresses = _addresses_to_check(operation, before)
        self._earlier: set[Deviation] = set()
        if self._addresses and before:
            found = self._deviations(before.machines, before.resources)
            self._earlier = {off for off in found if not self._is_to_be_repaired(off, before)}

    def check(self, machines: tuple[WantedMachine, ...], resources: tuple[Resource, ...]) -> None:
        """Raises CloudError unless the cloud comes to agree."""
        if not self._addresses:
            return
        for seconds in SETTLING_PAUSES:
            self._operation.pause(seconds)
            try:
                found = self._deviations(machines, resources)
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
        """Whether it is a rule in a new firewall, which an account's own tools may add."""
        return off.kind == "rule_added" and self._operation.actions.get(off.subject) == "create"

    def _is_to_be_repaired(self, off: Deviation, before: Record) -> bool:
        if off.advice:
            return False
        if any((known.subject, known.kind) == (off.subject, off.kind) for known in self._operation.deviations):
            return True
        # An unfinished apply may have made half of a change that the spec has since taken back.
        return off.subject in before.in_progress and off.kind in ("rule_removed", "resized", "retagged")

    def _deviations(self, machines: tuple[WantedMachine, ...], resources: tuple[Resource, ...]) -> list[Deviation]:
        """Returns those at the addresses to check. Each subject is an address."""
        blueprint = self._operation.blueprint([m for m in machines if m.id and not m.fault], resources)
        address = blueprint.cluster.address
        found = self._provisioner.inspect(replace(blueprint, inspects_route=address("network") in self._addresses))
        named = (replace(off, subject=address(off.subject)) for off in found)
        return [off for off in named if off.subject in self._addresses]


def _addresses_to_check(operation: Operation, before: Record | None) -> set[str]:
    """Lists firewalls, machines that change in place, and repairs. Starting and stopping need no further look."""
    firewalls = {address for address in operation.actions if address.endswith(".firewall")}
    if not before:
        return firewalls
    shapes = {machine.id: machine.shape for machine in before.machines}
    reshaped = {before.cluster.address(m.key) for m in operation.planned if m.id and m.shape != shapes.get(m.id)}
    return firewalls | reshaped | {off.subject for off in operation.deviations} | before.in_progress
