"""In place of Pulumi, for machines that muster only borrows: joining them, and leaving them."""

import contextlib
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from muster.engine.events import Progress, Report
from muster.engine.nodes import footprint
from muster.engine.nodes.fleet import Fleet, in_parallel, succeeded
from muster.engine.nodes.logins import QUICK_LOGIN_TIMEOUT
from muster.engine.nodes.node import Node, Unreachable
from muster.engine.plan.model import ClusterPlan
from muster.engine.state.keys import create_keys
from muster.engine.state.machine_settings import edit_endpoint, edit_shape
from muster.engine.state.model import Host, Machine
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, error, listed, note
from muster.schemas.machine_settings import hiding, revealing
from muster.stacks.errors import CloudError
from muster.stacks.machines import Endpoint
from muster.stacks.provider import LendsMachines


@dataclass
class StaticHosts:
    plan: ClusterPlan
    transaction: Transaction
    backend: LendsMachines
    new_fleet: Callable[[float | None], Fleet]
    report: Report
    setting_values: Mapping[str, str]

    def apply(self, before_disrupting: Callable[[], None]) -> None:
        """Every new host answers before anything changes, so a mistyped one costs no job and is never recorded."""
        plan, transaction = self.plan, self.transaction
        if not transaction.current:
            transaction.clear_leftovers()
            create_keys(transaction, self.setting_values)
            transaction.save(plan.first_state(uuid.uuid4().hex[:16], plan.candidates[0].site))
        try:
            machines = self._reached()
        except MusterError as problem:
            if not transaction.state.established:
                transaction.forget()
            raise MusterError(*problem.diagnostics, note("Nothing was changed", "Every host must answer.")) from None
        staying = {machine.key for machine in machines}
        if any(machine.key not in staying for machine in transaction.state.machines):
            with contextlib.closing(self.new_fleet(QUICK_LOGIN_TIMEOUT)) as fleet:
                self._leave([node for node in fleet.nodes if node.member.machine.key not in staying], before_disrupting)
        generation = max([transaction.state.generation, *(machine.generation for machine in machines)])
        transaction.update(machines=machines, generation=generation, deviations=(), established=True)
        with contextlib.closing(self.new_fleet(None)) as fleet:
            joining = [node for node in fleet.nodes if node.member.host.access is None]
            succeeded(in_parallel(joining, lambda node: footprint.move_in(node, plan.spec)))

    def _reached(self) -> tuple[Machine, ...]:
        changed = {change.address for change in self.plan.changes if change.type == "node"}
        asked = [machine for machine in self.plan.machines if machine.address(self.plan.name) in changed]
        reveal, hide = revealing(lambda: self.setting_values), hiding({})
        endpoints = self.backend.reach([edit_shape(machine.shape, reveal) for machine in asked])
        found = [edit_endpoint(endpoint, hide) for endpoint in endpoints]
        reached = {machine.key: _at(machine, endpoint) for machine, endpoint in zip(asked, found, strict=True)}
        return tuple(reached.get(machine.key, machine) for machine in self.plan.machines)

    def _leave(self, nodes: list[Node], before_disrupting: Callable[[], None]) -> None:
        transaction, name = self.transaction, self.plan.name
        absent = dict(zip(nodes, in_parallel(nodes, Node.connect), strict=True))
        if self.plan.mode == "destroy" and all(absent.values()):  # then the fault is most likely at this end
            causes = (problem.diagnostics[0] for problem in absent.values() if problem)
            detail = f"No host of {name} answers, and its job may still run there. Nothing was changed."
            fix = f"Try again when they do, or give up on them with `muster destroy {name} --purge`."
            raise CloudError("permanent", *causes, error("Not destroyed", detail, fix))
        before_disrupting()
        # Should this be cut short and the host be wanted after all, nothing is taken to be there any more.
        emptied = {node.member.id: Host(node.member.host.endpoint) for node in nodes}
        transaction.save(transaction.state.with_hosts(emptied))
        results = in_parallel(nodes, lambda node: self._leave_one(node, absent[node]))
        try:
            succeeded(results)
        except MusterError as problem:
            raise CloudError("permanent", *problem.diagnostics) from None

    def _leave_one(self, node: Node, absence: MusterError | None) -> None:
        address = node.member.machine.address(self.plan.name)
        try:
            if absence:
                raise absence
            kept = footprint.leave(node)
        except Unreachable as problem:
            self.report(footprint.left_behind(self.transaction.state, [node.member], problem))
            return
        if kept:
            detail = f"On {address} these were changed after the sync, and stay: {listed(kept, most=10)}."
            self.report(note("Changed files kept", detail))
        self.report(Progress(self.plan.name, None, "machines", "started", f"{address} left"))


def _at(machine: Machine, found: Endpoint) -> Machine:
    """Its peers keep the address that they know, unless the spec says otherwise."""
    (host,) = machine.hosts
    old = host.endpoint
    if old and old.route and found.route and old.route.host.private_address == found.route.host.private_address:
        found = replace(old, route=found.route)
    return replace(machine, id=f"{found.user}@{found.address}/{machine.key}", hosts=(replace(host, endpoint=found),))
