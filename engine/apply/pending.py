"""Waits for machines that are in a queue. They keep their place whatever happens to the apply."""

from collections.abc import Callable

from muster.engine.cluster import Cluster
from muster.engine.events import Progress, Report
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.model import ClusterState
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import Diagnostic, failure, listed, note
from muster.stacks.errors import CloudError
from muster.stacks.retry import exponential, poll


def reasons(state: ClusterState) -> list[str]:
    """Says why machines are pending, with one line for each reason. Empty if none is."""
    addresses: dict[str, list[str]] = {}
    for machine in state.machines:
        if machine.pending:
            addresses.setdefault(machine.pending, []).append(machine.address(state.name))
    return [f"{listed(waiting)} pending: {reason}" for reason, waiting in addresses.items()]


def left_pending(state: ClusterState) -> Diagnostic:
    fix = f"Nothing runs on {state.name} until you apply again. `muster destroy {state.name}` leaves the queue."
    return note("Machines are pending", "\n".join(reasons(state)), fix)


def wait(cluster: Cluster, transaction: Transaction, report: Report, pause: Callable[[float], None]) -> None:
    """Waits without the lock until no machine is pending, and stores them as they then are."""
    seen, said = transaction.state, list[str]()
    with transaction.unlocked():
        for _ in poll(exponential(0.5, 15), sleep=pause):
            try:
                live = cluster.provisioner.observe(seen.identity)
            except CloudError as problem:
                if problem.kind != "transient":
                    raise
                continue
            seen = with_live_machines(seen, live)
            lines = reasons(seen)
            if not lines or _lost(seen):
                break
            for line in (line for line in lines if line not in said):
                report(Progress(seen.name, None, "machines", "started", line))
            said = lines
    transaction.save(seen)
    if lost := _lost(seen):
        detail = f"{listed(lost)} ended while {seen.name} waited in the queue."
        raise failure("A pending machine did not start", detail, "Apply again.")
    report(Progress(seen.name, None, "machines", "done"))


def _lost(state: ClusterState) -> list[str]:
    """Lists the machines that should run, and are neither running nor pending."""
    wanted = (machine for machine in state.machines if not machine.standby)
    return [m.address(state.name) for m in wanted if not m.id or m.fault or m.power != "running"]
