"""Waits for machines that are in a queue. They keep their place whatever happens to the apply."""

from collections.abc import Callable

from muster.engine.cluster import Cluster
from muster.engine.events import Progress, Report
from muster.engine.state.model import ClusterState, StalePlan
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
    name, before = transaction.name, transaction.state
    try:
        with transaction.unlocked():
            seen = _poll(cluster, before, report, pause)
    except StalePlan:  # which would be planned again, and so undo the other command: even a destroy
        detail = f"Another command changed {name} while this one waited in the queue, so this one goes no further."
        raise failure("Cluster changed while pending", detail, f"See `muster status {name}`.") from None
    transaction.save(seen)
    if lost := _lost(seen):
        detail = f"{listed(lost)} ended while {name} waited in the queue."
        raise failure("A pending machine did not start", detail, "Apply again.")
    report(Progress(name, None, "machines", "done"))


def _poll(cluster: Cluster, state: ClusterState, report: Report, pause: Callable[[float], None]) -> ClusterState:
    """Reports each new reason, and returns the state once no machine is pending or one is lost."""
    said: list[str] = []
    for _ in poll(exponential(0.5, 15), sleep=pause):
        try:
            state = cluster.refresh_machines(state)
        except CloudError as problem:
            if problem.kind != "transient":
                raise
        lines = reasons(state)
        if not lines or _lost(state):
            break
        for line in lines:
            if line not in said:
                report(Progress(state.name, None, "machines", "started", line))
        said = lines
    return state


def _lost(state: ClusterState) -> list[str]:
    """Lists the machines that should run, and are neither running nor pending."""
    wanted = (machine for machine in state.machines if not machine.standby)
    return [m.address(state.name) for m in wanted if not m.id or m.fault or m.power != "running"]
