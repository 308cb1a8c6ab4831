"""recover."""

from msgspec.structs import replace

from muster.engine.api import reporting
from muster.engine.api.applying import run_plan
from muster.engine.api.callbacks import SILENT, Callbacks
from muster.engine.api.reports import StatusReport
from muster.engine.api.targets import PathLike, cost_cap, store_address
from muster.engine.apply import bills
from muster.engine.apply.options import Options
from muster.engine.apply.refresh import refreshed
from muster.engine.events import Report
from muster.engine.nodes.fleet import in_parallel, succeeded
from muster.engine.nodes.logins import Logins
from muster.engine.plan import gather, guards
from muster.engine.plan.recovery import OutOfRetries, plan_recovery, plan_stopping_survivors
from muster.engine.plans import Plan
from muster.engine.state.lock import Locked
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, note
from muster.stacks import registry


def recover(
    *names: str,
    state: PathLike | None = None,
    budget: int = 20,
    max_hourly_cost: float | None = None,
    lock_timeout: float = 0.0,
    keep_unreachable: bool = False,
    callbacks: Callbacks = SILENT,
) -> StatusReport:
    """Brings preempted spot jobs back, as they were last applied. It reads no spec, and asks for no approval."""
    address = store_address(state)
    store = Store(address)
    states = [*map(store.require, names)] if names else store.states()
    on_spot = [stored.name for stored in states if stored.spec.may_use_spot]

    logins = Logins()

    def prepare(name: str, report: Report) -> Plan | list[Diagnostic]:
        try:
            store.wait_until_free(name, lock_timeout)
        except Locked as held:  # whoever has it is looking after it
            return [note("Left alone", held.diagnostics[0].detail)]
        seen = refreshed(store, store.require(name), logins)
        if seen.diagnostics:
            raise MusterError(*(replace(diagnostic, severity="error") for diagnostic in seen.diagnostics))
        try:
            found = plan_recovery(seen.state, registry.open_catalog(seen.state.cloud), budget)
        except OutOfRetries as problem:
            bills.attach(problem, _stop_survivors(seen.state, address, report))
            raise
        if found is None or isinstance(found, Diagnostic):
            return [found] if found else []
        return guards.with_cap(gather.stored_plan([found], [], address), cost_cap(max_hourly_cost))

    def recover_one(name: str, report: Report) -> list[Diagnostic]:
        with bills.reported_on_failure(store, [name], live=True):
            if not isinstance(plan := prepare(name, report), Plan):
                return plan
            run_plan(plan, Options(detach=True, keep_unreachable=keep_unreachable, logins=logins), report)
        return [note("Recovered", f"The job of {name} is running again.")]

    with logins, bills.reported_on_failure(store, on_spot):
        with callbacks.events(len(on_spot)) as report:
            results = in_parallel(on_spot, lambda name: recover_one(name, report))
        diagnostics = [diagnostic for result in results if isinstance(result, list) for diagnostic in result]
        for diagnostic in diagnostics:
            callbacks.on_event(diagnostic)
        succeeded(results)
    return reporting.status_report(store, on_spot, diagnostics)


def _stop_survivors(state: ClusterState, address: str | None, report: Report) -> list[Diagnostic]:
    try:
        if not (stopping := plan_stopping_survivors(state, registry.open_catalog(state.cloud))):
            return []
        run_plan(gather.stored_plan([stopping], [], address), Options(), report)
    except MusterError as problem:
        return list(problem.diagnostics)
    return [note("Survivors stopped", f"No job will come back to {state.name} unasked. Its disks are kept.")]
