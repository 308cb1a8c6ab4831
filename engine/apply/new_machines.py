"""Keeps a failed apply from leaving new machines that nobody can reach, and that no autostop would ever end."""

import contextlib
import threading
import time
from collections.abc import Iterator

from muster.engine.apply import bills
from muster.engine.cluster import Cluster
from muster.engine.nodes.environment import Environment
from muster.engine.nodes.fleet import in_parallel
from muster.engine.nodes.logins import QUICK_LOGIN_TIMEOUT
from muster.engine.plans import ClusterPlan
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.model import Machine
from muster.engine.state.transaction import Transaction
from muster.engine.state.unreached import UnreachedMarks
from muster.schemas.diagnostics import Diagnostic, MusterError, listed, note, warning


class NewMachines:
    """An interrupt, which sets `closed`, removes nothing: the next apply goes on with these machines."""

    def __init__(self, cluster: Cluster, plan: ClusterPlan, transaction: Transaction, closed: threading.Event) -> None:
        self._cluster, self._plan, self._transaction, self._closed = cluster, plan, transaction, closed
        self.note_booting()

    def note_booting(self) -> None:
        """Starts the time that the machines have to accept a login."""
        self._booting_since = time.monotonic()

    @contextlib.contextmanager
    def marking(self) -> Iterator[None]:
        """Marks the machines that the plan makes inside this block, even if it fails."""
        plan = self._plan
        made = {change.address for change in plan.changes if change.action in ("create", "replace")}
        new = [machine for machine in plan.machines if machine.address(plan.name) in made and not machine.id]
        keys = {machine.key for machine in new if not self._cluster.catalog.capabilities(machine.shape).is_shared}
        try:
            yield
        finally:
            self.note_booting()
            if keys and (state := self._transaction.current):
                with contextlib.suppress(MusterError):  # without its mark a machine is kept, and reported
                    self._transaction.confirm()
                    self._marks().add(m for m in state.machines if m.id and m.key in keys)

    @contextlib.contextmanager
    def removed_on_failure(self, *, keep: bool) -> Iterator[None]:
        """If the block fails, removes the marked machines that do not accept a last login."""
        try:
            yield
        except Exception as problem:
            wants_them_up = self._plan.mode in ("apply", "start") and self._plan.spec.power == "running"
            if wants_them_up and self._transaction.current and not self._closed.is_set():
                bills.attach(problem, self._give_up(keep))
            raise

    def _marks(self) -> UnreachedMarks:
        state = self._transaction.state
        return UnreachedMarks(self._transaction.store, state.name, state.lineage)

    def _unreached(self) -> list[Machine]:
        marks, machines = self._marks(), self._transaction.state.machines
        if any(machine.pending for machine in machines):  # no login has been tried, and they keep their place
            return []
        return [m for m in machines if m.power == "running" and not m.standby and marks.has(m)]

    def _give_up(self, keep: bool) -> list[Diagnostic]:
        try:
            self._transaction.confirm()
            if self._unreached():
                self._try_once_more()
            machines = self._unreached()
        except MusterError:  # the store or the lock is lost, which the apply's own error says
            return []
        if not machines or self._closed.is_set():
            return []
        name = self._plan.name
        detail = f"{listed(machine.address(name) for machine in machines)} never accepted a login"
        if keep:
            fix = "An apply that fails without --keep-unreachable removes it."
            return [warning("Unreachable machine kept", f"{detail}, so nothing will stop it by itself.", fix)]
        try:
            self._remove(machines)
        except MusterError as problem:
            cause = problem.diagnostics[0]
            detail += f", and removing it failed. {cause.summary}: {cause.detail}"
            return [warning("Unreachable machine not removed", detail, f"Run `muster destroy {name}`.")]
        fix = "The next apply makes it again. To keep such a machine for a look, pass --keep-unreachable."
        return [note("Unreachable machine removed", f"{detail}, so nothing was on it.", fix)]

    def _try_once_more(self) -> None:
        """Logs in, since the apply may have failed before their turn. One that answers gets its autostop timer."""
        state, unreached = self._transaction.state, {machine.key for machine in self._unreached()}
        timeout = state.spec.seconds("MUSTER_SSH_TIMEOUT", int(self._cluster.provisioner.login_timeout))
        time_left = timeout - (time.monotonic() - self._booting_since)
        login_timeout = max(time_left, min(timeout, QUICK_LOGIN_TIMEOUT))
        with contextlib.closing(self._cluster.connect(state, login_timeout)) as fleet:
            nodes = [node for node in fleet.nodes if node.member.machine.key in unreached]
            in_parallel(nodes, Environment(fleet).configure)

    def _remove(self, machines: list[Machine]) -> None:
        """Deletes them, and leaves state as for any machine that has gone, which makes the checkpoint stale."""
        state, marks = self._transaction.state, self._marks()
        ids = {machine.id for machine in machines}
        live = self._cluster.provisioner.observe(state.identity)
        self._transaction.confirm()
        self._cluster.provisioner.remove(state.identity, [machine for machine in live if machine.id in ids])
        self._transaction.save(with_live_machines(state, [machine for machine in live if machine.id not in ids]))
        for machine in machines:
            marks.clear(machine)
