"""Waits for machines that are in a queue. They keep their place if the apply is interrupted."""

import threading
import time

from muster.engine.apply.new_machines import release_gang
from muster.engine.apply.operation import ApplyOperation
from muster.engine.events import Progress
from muster.engine.state.model import ClusterState, StalePlan
from muster.schemas.diagnostics import failure, listed, note
from muster.stacks.errors import CloudError
from muster.stacks.retry import exponential, poll


def _reasons(state: ClusterState) -> list[str]:
    """Says why machines are pending, with one line for each reason. Empty if none is."""
    addresses: dict[str, list[str]] = {}
    for machine in state.machines:
        if machine.pending:
            addresses.setdefault(machine.pending, []).append(machine.address(state.name))
    return [f"{listed(waiting)} pending: {reason}" for reason, waiting in addresses.items()]


def wait_until_running(operation: ApplyOperation, gate: threading.Semaphore) -> bool:
    """Waits until no machine is pending, without the lock or its turn at `gate`. False if the apply is to end here."""
    name, transaction = operation.plan.name, operation.transaction
    if operation.plan.spec.power != "running" or not (lines := _reasons(transaction.state)):
        return True
    if operation.options.detach:
        fix = f"Nothing runs on {name} until you apply again. `muster destroy {name}` leaves the queue."
        operation.report(note("Machines are pending", "\n".join(lines), fix))
        return False
    before = transaction.state
    try:
        with transaction.unlocked():
            gate.release()
            try:
                seen = _poll(operation)
            finally:
                gate.acquire()
    except StalePlan:  # which would be planned again, and so undo the other command: even a destroy
        detail = f"Another command changed {name} while this one waited in the queue, so this one goes no further."
        raise failure("Cluster changed while pending", detail, f"See `muster status {name}`.") from None
    transaction.save(seen)
    operation.booting_since = time.monotonic()
    if lost := _lost(seen):
        machine_id = next((m.id for m in before.machines if m.id and m.address(name) in lost), None)
        why = operation.cluster.provisioner.why_lost(before.identity, machine_id) if machine_id else ""
        detail = f"{listed(lost)} ended while {name} waited in the queue. {why}".rstrip()
        if release_gang(operation):
            detail += " The new machines were given up."
        raise failure("A pending machine did not start", detail, "Apply again.")
    operation.report(Progress(name, None, "machines", "done"))
    return True


def _poll(operation: ApplyOperation) -> ClusterState:
    """Reports each new reason, and returns the state once no machine is pending or one is lost."""
    state = operation.transaction.state
    said: list[str] = []
    for _ in poll(exponential(0.5, 15), sleep=operation.pause):
        try:
            state = operation.cluster.refresh_machines(state)
        except CloudError as problem:
            if problem.kind != "transient":
                raise
        lines = _reasons(state)
        if not lines or _lost(state):
            break
        for line in lines:
            if line not in said:
                operation.progress(line)
        said = lines
    return state


def _lost(state: ClusterState) -> list[str]:
    """Lists the machines that should run, and are neither running nor pending."""
    wanted = (machine for machine in state.machines if not machine.standby)
    return [m.address(state.name) for m in wanted if not m.id or m.fault or m.power != "running"]
