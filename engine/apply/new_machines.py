"""Keeps a failed apply from leaving new machines that nobody can reach, and that no autostop would ever end.

An interrupt removes nothing: the next apply goes on with these machines.
"""

import contextlib
import time
from collections.abc import Iterator

from muster.engine.apply import bills
from muster.engine.apply.operation import ApplyOperation
from muster.engine.nodes.environment import Environment
from muster.engine.nodes.logins import QUICK_LOGIN_TIMEOUT
from muster.engine.nodes.tasks import on_each
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.model import Machine
from muster.engine.state.unreached import UnreachedMarks
from muster.schemas.diagnostics import Diagnostic, MusterError, listed, note, warning


@contextlib.contextmanager
def marking(operation: ApplyOperation) -> Iterator[None]:
    """Marks the machines that the plan makes inside this block, even if it fails."""
    plan = operation.plan
    new = [m for m in plan.machines if operation.actions.get(m.address(plan.name)) in ("create", "replace")]
    keys = {m.key for m in new if not (m.id or operation.cluster.catalog.capabilities(m.shape).is_shared)}
    if plan.shares_home:  # its job starts with no login
        keys = set()
    try:
        yield
    finally:
        operation.booting_since = time.monotonic()
        if keys and (state := operation.transaction.current):
            with contextlib.suppress(MusterError):  # without its mark a machine is kept, and reported
                operation.transaction.confirm()
                _marks(operation).add(m for m in state.machines if m.id and m.key in keys)


@contextlib.contextmanager
def removed_on_failure(operation: ApplyOperation) -> Iterator[None]:
    """If the block fails, removes the marked machines that do not accept a last login."""
    try:
        yield
    except Exception as problem:
        wants_them_up = operation.plan.mode in ("apply", "start") and operation.plan.spec.power == "running"
        if wants_them_up and operation.transaction.current and not operation.closed.is_set():
            bills.attach(problem, _give_up(operation))
        raise


def release_gang(operation: ApplyOperation) -> bool:
    """Removes the new machines of a gang that cannot fill, if its cloud wants that. Says whether it removed any."""
    marks, capabilities = _marks(operation), operation.cluster.catalog.capabilities
    machines = [
        m for m in operation.transaction.state.machines if capabilities(m.shape).starts_as_gang and marks.has(m)
    ]
    if machines:
        _remove(operation, machines)
    return bool(machines)


def _marks(operation: ApplyOperation) -> UnreachedMarks:
    state = operation.transaction.state
    return UnreachedMarks(operation.transaction.store, state.name, state.lineage)


def _unreached(operation: ApplyOperation) -> list[Machine]:
    marks, machines = _marks(operation), operation.transaction.state.machines
    if any(machine.pending for machine in machines):  # no login has been tried, and they keep their place
        return []
    return [m for m in machines if m.power == "running" and not m.standby and marks.has(m)]


def _give_up(operation: ApplyOperation) -> list[Diagnostic]:
    try:
        operation.transaction.confirm()
        if _unreached(operation):
            _try_once_more(operation)
        machines = _unreached(operation)
    except MusterError:  # the store or the lock is lost, which the apply's own error says
        return []
    if not machines or operation.closed.is_set():
        return []
    name = operation.plan.name
    detail = f"{listed(machine.address(name) for machine in machines)} never accepted a login"
    if operation.options.keep_unreachable:
        fix = "An apply that fails without --keep-unreachable removes it."
        return [warning("Unreachable machine kept", f"{detail}, and bills until it is stopped.", fix)]
    try:
        _remove(operation, machines)
    except MusterError as problem:
        cause = problem.diagnostics[0]
        detail += f", and removing it failed. {cause.summary}: {cause.detail}"
        return [warning("Unreachable machine not removed", detail, f"Run `muster destroy {name}`.")]
    fix = "The next apply makes it again. To keep such a machine for a look, pass --keep-unreachable."
    return [note("Unreachable machine removed", f"{detail}, so nothing was on it.", fix)]


def _try_once_more(operation: ApplyOperation) -> None:
    """Logs in, since the apply may have failed before their turn. One that answers gets its autostop timer."""
    state, unreached = operation.transaction.state, {machine.key for machine in _unreached(operation)}
    timeout = state.spec.seconds("MUSTER_SSH_TIMEOUT", int(operation.cluster.provisioner.login_timeout))
    time_left = timeout - (time.monotonic() - operation.booting_since)
    login_timeout = max(time_left, min(timeout, QUICK_LOGIN_TIMEOUT))
    with contextlib.closing(operation.cluster.connect(state, login_timeout)) as fleet:
        nodes = [node for node in fleet.nodes if node.member.machine.key in unreached]
        on_each(nodes, Environment(fleet).configure)


def _remove(operation: ApplyOperation, machines: list[Machine]) -> None:
    """Deletes them, and leaves state as for any machine that has gone, which makes the checkpoint stale."""
    state, live, ids = operation.transaction.state, operation.observe(), {machine.id for machine in machines}
    operation.remove([machine for machine in live if machine.id in ids])
    operation.transaction.save(with_live_machines(state, [machine for machine in live if machine.id not in ids]))
    for machine in machines:
        _marks(operation).clear(machine)
