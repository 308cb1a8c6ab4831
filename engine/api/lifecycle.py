"""destroy, stop and start, which act on stored clusters and read no spec."""

from collections.abc import Sequence
from typing import Any

from muster.engine.api import applying, planning, reporting
from muster.engine.api.callbacks import SILENT, Callbacks
from muster.engine.api.reports import StatusReport
from muster.engine.api.targets import PathLike, cluster_names, cost_cap, store_address
from muster.engine.apply.options import Options
from muster.engine.nodes.logins import Logins
from muster.engine.plan import guards
from muster.engine.plans import Mode, Plan
from muster.engine.state.store import Store
from muster.schemas.diagnostics import MusterError, note
from muster.stacks.errors import CloudError, NoAccess


def destroy(*targets: PathLike, purge: bool = False, **keys: Any) -> StatusReport:
    """Deletes clusters, with their disks. With `purge`, one whose cloud refuses for good is forgotten instead."""
    return _plan_and_apply("destroy", targets, None, purge, **keys)


def stop(*targets: PathLike, **keys: Any) -> StatusReport:
    """Powers clusters off, and keeps their disks."""
    return _plan_and_apply("stop", targets, None, False, **keys)


def start(*targets: PathLike, max_hourly_cost: float | None = None, **keys: Any) -> StatusReport:
    """Powers stopped clusters on. A job that the stop interrupted starts again."""
    return _plan_and_apply("start", targets, cost_cap(max_hourly_cost), False, **keys)


def _plan_and_apply(
    mode: Mode,
    targets: Sequence[PathLike],
    cap: float | None,
    purge: bool,
    *,
    name: str | None = None,
    state: PathLike | None = None,
    callbacks: Callbacks = SILENT,
    **keys: Any,
) -> StatusReport:
    logins = Logins()
    options = Options(detach=True, logins=logins, **keys)

    def attempt() -> StatusReport:
        address = store_address(state, targets)
        store = Store(address)
        names = [name] if name else cluster_names(targets, store)
        applying.wait_for_locks(store, names, options.lock_timeout)
        plan = planning.plan_stored(names, mode, address, refresh=not purge, logins=logins)
        with applying.reporting_bills(plan):
            plan = guards.with_cap(plan, cap)
            shown = applying.show_plan(plan, callbacks)
            applying.get_approval(plan, shown, callbacks)
            if purge:
                return _destroy_or_forget(plan, options, callbacks)
            return applying.run_and_report(plan, shown, options, callbacks)

    with logins:
        return applying.replanning_if_stale(attempt, callbacks)


def _destroy_or_forget(plan: Plan, options: Options, callbacks: Callbacks) -> StatusReport:
    from muster.engine.apply import purge

    warnings = []
    for cluster in plan.clusters:
        try:
            with callbacks.events(len(plan.clusters)) as report:
                live_plan = planning.plan_stored(
                    [cluster.name], "destroy", plan.state, refresh=True, logins=options.logins
                )
                applying.run_plan(live_plan, options, report)
            callbacks.on_destroyed(cluster.name)
        except MusterError as problem:
            if not purge.is_hopeless(problem):
                if not isinstance(problem, NoAccess | CloudError):
                    raise
                detail = f"This may be temporary, and the machines of {cluster.name} may still bill."
                fix = f"Fix it and try again. If the account is gone, run `muster state forget {cluster.name}`."
                raise MusterError(*problem.diagnostics, note("Nothing was forgotten", detail, fix)) from None
            warnings.append(purge.forget(Store(plan.state), cluster.name, problem, cluster.spec))
            callbacks.on_event(warnings[-1])
    return StatusReport(clusters=[], diagnostics=reporting.messages(warnings))
