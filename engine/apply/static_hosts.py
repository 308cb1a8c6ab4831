"""Joins and leaves the machines that outlive their cluster, so that muster takes away only its own footprint."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from muster.engine.cluster import Cluster
from muster.engine.events import Progress, Report
from muster.engine.nodes import footprint
from muster.engine.nodes.fleet import in_parallel, succeeded
from muster.engine.nodes.logins import QUICK_LOGIN_TIMEOUT
from muster.engine.nodes.node import Node, Unreachable
from muster.engine.plans import ClusterPlan
from muster.engine.state.model import Host
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, error, listed, note
from muster.stacks.errors import CloudError


@dataclass
class StaticHosts:
    """Logs in only to machines whose capabilities say that they are shared."""

    cluster: Cluster
    plan: ClusterPlan
    transaction: Transaction
    report: Report

    def join(self) -> None:
        """Starts the footprint on each host that has not been set up."""
        if shared := self._shared_keys():
            with contextlib.closing(self.cluster.connect(self.transaction.state)) as fleet:
                joining = [n for n in fleet.nodes if n.member.machine.key in shared and n.member.host.access is None]
                succeeded(in_parallel(joining, lambda node: footprint.start(node, self.plan.spec)))

    def leave(self, before_disrupting: Callable[[], None]) -> None:
        """Calls `before_disrupting`, and then removes the footprint from each host that the plan drops."""
        leaving = self._shared_keys() - {machine.key for machine in self.plan.machines}
        if not leaving:
            before_disrupting()
            return
        with contextlib.closing(self.cluster.connect(self.transaction.state, QUICK_LOGIN_TIMEOUT)) as fleet:
            nodes = [node for node in fleet.nodes if node.member.machine.key in leaving]
            absent = self._log_in(nodes)
            before_disrupting()
            # Should this be cut short and the host be wanted after all, nothing is taken to be there any more.
            emptied = {node.member.id: Host(node.member.host.endpoint) for node in nodes}
            self.transaction.save(self.transaction.state.with_hosts(emptied))
            results = in_parallel(nodes, lambda node: self._leave_one(node, absent[node]))
        try:
            succeeded(results)
        except MusterError as problem:
            raise CloudError("permanent", *problem.diagnostics) from None

    def _shared_keys(self) -> set[str]:
        capabilities = self.cluster.catalog.capabilities
        return {m.key for m in self.transaction.state.machines if m.id and capabilities(m.shape).is_shared}

    def _log_in(self, nodes: list[Node]) -> dict[Node, MusterError | None]:
        """Returns why each node did not answer, or None."""
        name, absent = self.plan.name, dict(zip(nodes, in_parallel(nodes, Node.connect), strict=True))
        if self.plan.mode == "destroy" and all(absent.values()):  # then the fault is most likely at this end
            causes = (problem.diagnostics[0] for problem in absent.values() if problem)
            detail = f"No host of {name} answers, and its job may still run there. Nothing was changed."
            fix = f"Try again when they do, or give up on them with `muster destroy {name} --purge`."
            raise CloudError("permanent", *causes, error("Not destroyed", detail, fix))
        return absent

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
