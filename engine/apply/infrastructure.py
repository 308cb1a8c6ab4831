"""The Pulumi phase of an apply: a new cluster finds a place, and one that exists is changed where it is."""

import threading
from collections.abc import Callable, Mapping

import tenacity
from msgspec.structs import replace

from muster.engine.apply import checkpoints, records
from muster.engine.apply.failover import Failover
from muster.engine.apply.stack import Stack
from muster.engine.apply.verification import Verification
from muster.engine.events import Report
from muster.engine.plan.model import ClusterPlan
from muster.engine.state.keys import create_keys, read_keys
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.model import Machine
from muster.engine.state.store import key_of
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, error, failure, listed
from muster.stacks.errors import CloudError
from muster.stacks.machines import leftovers
from muster.stacks.provider import Backend
from muster.stacks.pulumi.driver import Closed, Driver


class Infrastructure:
    def __init__(
        self,
        plan: ClusterPlan,
        transaction: Transaction,
        backend: Backend,
        report: Report,
        setting_values: Mapping[str, str],
    ) -> None:
        self._plan, self._transaction, self._backend = plan, transaction, backend
        self._closed = threading.Event()
        if transaction.current:
            keys = read_keys(transaction.store, plan.name)
        else:
            transaction.clear_leftovers()
            keys = create_keys(transaction, setting_values)
        checkpoint = transaction.store.blobs.pulumi_url(key_of(plan.name, checkpoints.FOLDER))
        self._driver = Driver(checkpoint, keys.pulumi_passphrase, is_new=not transaction.current)
        self._stack = Stack(transaction, backend, self._driver, keys.client.public, keys.reveal, report, self._pause)
        self._stack.actions = {change.address: change.action for change in plan.changes}
        transaction.on_lost(self.close)

    def close(self) -> None:
        self._closed.set()
        self._driver.close()

    def apply(self, before_disrupting: Callable[[], None], *, retry_until_up: bool) -> None:
        """When this raises, state knows every machine that is left, and what is still to do."""
        try:
            self._apply(before_disrupting, retry_until_up)
        except Closed:
            self._transaction.confirm()  # which names a lost lock as the cause
            raise

    def _apply(self, before_disrupting: Callable[[], None], retry_until_up: bool) -> None:
        if self._transaction.current:
            self._recover(before_disrupting)
        state = self._transaction.current
        if self._plan.mode == "destroy":
            self._destroy(before_disrupting)
            return

        def announce(call: tenacity.RetryCallState) -> None:
            problem = call.outcome.exception() if call.outcome else None
            assert isinstance(problem, CloudError)
            self._stack.say(f"{problem.diagnostics[0].summary}: trying again in {call.upcoming_sleep:g} s")

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda e: retry_until_up and isinstance(e, CloudError) and e.may_work_elsewhere
            ),
            wait=tenacity.wait_exponential(multiplier=5, max=60),
            sleep=self._pause,
            before_sleep=announce,
        )
        if state and state.established:
            verification = Verification(self._plan, state, self._backend)  # before the first try changes anything
            try:
                retrying(self._change, before_disrupting, verification)
            except CloudError as problem:
                if not (problem.may_work_elsewhere and self._plan.recovers and len(self._plan.candidates) > 1):
                    raise
                Failover(self._plan, self._transaction, self._stack).move()
            return
        try:
            retrying(lambda: Failover(self._plan, self._transaction, self._stack).land())
        except MusterError:
            left = self._transaction.current
            if not (left and (left.established or left.in_progress)):
                self._transaction.forget()
            raise

    def _recover(self, before_disrupting: Callable[[], None]) -> None:
        """Clears up after an unfinished apply, and after a checkpoint that was damaged or overwritten."""
        transaction, state = self._transaction, self._transaction.state
        self._stack.unfinished = frozenset(state.in_progress)
        is_suspect = checkpoints.restore(transaction)
        checkpoint = checkpoints.read(transaction)
        if unrecorded := checkpoint.lacks(state.identity.machines):
            self._remove_unrecorded(unrecorded, before_disrupting)
        is_unfinished = bool(is_suspect or state.in_progress or checkpoint.unfinished)
        self._stack.needs_refresh = is_unfinished or state.checkpoint_is_stale
        if is_unfinished:
            self._stack.remove_strays()

    def _remove_unrecorded(self, ids: set[str], before_disrupting: Callable[[], None]) -> None:
        """Deletes machines that no checkpoint knows, if the plan does. Pulumi would make a kept one a second time."""
        plan, transaction = self._plan, self._transaction
        if kept := [machine.address(plan.name) for machine in plan.machines if machine.id in ids]:
            detail = f"Neither it nor any copy of it knows {listed(kept)}. Nothing was changed."
            fix = (
                f"Restore {transaction.store.blobs.describe(key_of(plan.name, checkpoints.FOLDER))} from a backup, "
                "consent with --replace ADDRESS, or destroy the cluster."
            )
            raise failure("Pulumi's checkpoint is lost", detail, fix)
        before_disrupting()
        records.store_intent(transaction, plan, plan.machines)
        self._stack.remove([m for m in self._backend.observe(transaction.state.identity) if m.id in ids])

    def _change(self, before_disrupting: Callable[[], None], verification: Verification) -> None:
        plan, transaction, stack = self._plan, self._transaction, self._stack
        state = transaction.state
        kept = tuple(machine for machine in plan.machines if machine.id)
        wanted = plan.machines if plan.mode == "apply" else kept  # `stop` leaves a machine that has gone as it is
        if plan.mode != "stop":
            transaction.update(site=stack.preflight(replace(state, spec=plan.spec), wanted, plan.resources)[0])
        if any(machine.id for machine in state.machines):
            stack.check_preview(wanted, plan.resources)
        if any(change.disrupts for change in plan.changes):
            before_disrupting()
        records.store_intent(transaction, plan, plan.machines)
        try:
            self._clear_drift(kept)
            if kept != wanted and (state.in_progress or any(change.action == "replace" for change in plan.changes)):
                stack.up(kept, plan.resources)  # old machines go first: their quota may be all there is
            stack.up(wanted, plan.resources)
            checkpoint_is_stale = stack.complete(wanted, plan.resources)
            verification.check(transaction.state, self._pause)
        except CloudError as problem:
            try:
                self._release_new_machines()
            except MusterError as second:
                left = error("Not cleaned up", "New machines may still be running.", "Apply again, or destroy.")
                raise MusterError(*dict.fromkeys((*problem.diagnostics, *second.diagnostics)), left) from None
            raise
        records.store_result(transaction, plan, plan.machines, self._backend, self._pause, checkpoint_is_stale)

    def _clear_drift(self, kept: tuple[Machine, ...]) -> None:
        """Removes strays, and stops the machines that are not ready, so that the next `up` starts them afresh."""
        plan, transaction, state = self._plan, self._transaction, self._transaction.state
        if strays := {off.value for off in state.deviations if off.kind == "stray"}:
            self._stack.remove([m for m in self._backend.observe(state.identity) if m.id in strays])
        restarting = {change.address for change in plan.changes if change.action == "restart"}
        unready = restarting & {off.subject for off in state.deviations if off.kind == "not_ready"}
        if unready:
            halted = tuple(replace(m, power="stopped") if m.address(plan.name) in unready else m for m in kept)
            self._stack.up(halted, plan.resources)
            self._stack.complete(halted, plan.resources)
            transaction.save(with_live_machines(state, self._backend.observe(state.identity)))

    def _release_new_machines(self) -> None:
        """A gang that cannot fill pays for none of its new machines. The old ones are never given up for an error."""
        state = self._transaction.state
        cluster = state.identity
        live = self._backend.observe(cluster)
        self._stack.remove(leftovers(cluster, live))
        self._stack.needs_refresh = True
        self._transaction.save(with_live_machines(state, live))

    def _destroy(self, before_disrupting: Callable[[], None]) -> None:
        before_disrupting()
        state = self._transaction.state
        records.store_intent(self._transaction, self._plan, ())
        if obstacles := self._backend.obstacles(state.identity):
            self._stack.up((), state.resources)
            self._transaction.update(machines=(), job=None)
            detail = f"The machines are gone, but {listed(obstacles)}. muster's state keeps what is left."
            fix = "Free it, and run `muster destroy` again."
            raise CloudError("permanent", error("Something else holds the network", detail, fix))
        self._stack.tear_down()

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise Closed
