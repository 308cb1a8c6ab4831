"""apply, destroy, stop and start."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from muster.engine import api
from muster.engine.apply import bills
from muster.engine.cli import common, prompts
from muster.engine.cli.planning import plan_paths, plan_targets, redo
from muster.engine.cli.purging import destroy_or_purge
from muster.engine.plan import guards, review, saved
from muster.engine.plan.model import Mode, Plan, StalePlan
from muster.engine.state.store import Store
from muster.engine.views import reporting, reports, text
from muster.engine.views.plan_text import plan_lines
from muster.schemas.diagnostics import MusterError, failure, note, raise_errors

_REPLANS = 2

_approval = click.option("-y", "--auto-approve", "--yes", "yes", is_flag=True, help="Do not ask.")
_abandon = click.option("--abandon-uploads", is_flag=True, help="Do not wait for buckets' pending uploads.")
_purge = click.option(
    "--purge", is_flag=True, help="Forget a cluster that cannot be reached, and list what may be left."
)
keep_unreachable = click.option(
    "--keep-unreachable", is_flag=True, help="Keep a new machine that never accepts a login, for a look."
)
_retry = click.option("--retry-until-up", is_flag=True, help="Keep trying while there is no capacity or quota.")


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--allow-destroy", is_flag=True, help="With -y: a disk may be lost.")
@click.option("--allow-interrupt", is_flag=True, help="With -y: a running job may be interrupted.")
@click.option("--allow-overwrite", is_flag=True, help="Replace files that have changed on a node, and keep a copy.")
@click.option("-d", "--detach", is_flag=True, help="Return once the run has started.")
@click.option("--refresh", is_flag=True, help="First look for drift, and repair it.")
@click.option("--reviewed", type=Path, metavar="PLANFILE", help="Go on only if the changes are those of this plan.")
@common.options(_approval, _retry, keep_unreachable, _abandon, redo, common.cost_cap, common.lock_timeout)
@common.options(common.overrides, common.where, common.formats)
def apply(
    paths: tuple[str, ...],
    yes: bool,
    allow_destroy: bool,
    allow_interrupt: bool,
    refresh: bool,
    reviewed: Path | None,
    max_hourly_cost: float | None,
    lock_timeout: float,
    **keys: Any,
) -> None:
    """Make clusters match their specs, or carry out a saved plan."""
    flags = ("detach", "retry_until_up", "abandon_uploads", "allow_overwrite", "keep_unreachable")
    manner = {name: keys.pop(name) for name in flags}
    if any(saved.is_saved_plan(Path(path)) for path in paths):
        if len(paths) > 1 or reviewed or any(keys.values()):
            raise failure("A saved plan is applied as it is", "It takes no other path or override.", "Plan again.")
        plan = saved.read_plan(Path(paths[0]))
        named = common.chosen.get("state") or os.environ.get("MUSTER_STATE")
        plan = replace(plan, state=named or plan.state or common.store_address())
        if max_hourly_cost is None:
            max_hourly_cost = guards.cap_of(plan.clusters, common.cap_of(None))
        with _reporting_bills(plan):
            plan = guards.with_cap(plan, max_hourly_cost)
            _present(plan, lock_timeout)
            _carry_out(plan, may_ask=not yes, lock_timeout=lock_timeout, **manner)
        return
    approved = saved.read_plan(reviewed) if reviewed else None
    repair = refresh or bool(approved and any(cluster.repairs for cluster in approved.clusters))

    def plan_and_apply() -> None:
        plan = plan_paths(
            paths, for_apply=True, repair=repair, max_hourly_cost=max_hourly_cost, lock_timeout=lock_timeout, **keys
        )
        with _reporting_bills(plan):
            if approved:
                plan = _as_reviewed(plan, approved)
            if approved and max_hourly_cost is None:
                plan = guards.with_cap(plan, guards.cap_of((*plan.clusters, *approved.clusters)))
            _present(plan)
            if yes and not approved:
                raise_errors(api.missing_consent(plan, allow_destroy=allow_destroy, allow_interrupt=allow_interrupt))
            elif not approved:
                prompts.require_approval(plan)
            _carry_out(plan, may_ask=not yes, lock_timeout=lock_timeout, **manner)

    _until_fresh(plan_and_apply)


def _reporting_bills(plan: Plan) -> AbstractContextManager[None]:
    return bills.reported_on_failure(Store(plan.state), plan.names)


def _until_fresh(plan_and_apply: Callable[[], None]) -> None:
    """Machines that a killed command left starting or stopping may settle between a plan and its apply."""
    for _ in range(_REPLANS):
        try:
            return plan_and_apply()
        except StalePlan as moved:
            common.say([note("Planning again", moved.diagnostics[0].detail)])
    return plan_and_apply()


def _as_reviewed(plan: Plan, approved: Plan) -> Plan:
    try:
        return review.as_reviewed(plan, approved)
    except MusterError:
        from muster.engine.observe.recording import record

        _present(plan)
        for cluster in plan.clusters:  # or the next plan, which is offline, would miss what this one found
            record(Store(plan.state), cluster.name)
        raise


def _by_name(mode: Mode, summary: str, *extras: Any) -> click.Command:
    @click.command(mode, help=summary)
    @click.argument("targets", nargs=-1, required=True, metavar="NAME|PATH...")
    @click.option("-c", "--cluster", "name", metavar="NAME", help="The name that the spec was applied under.")
    @click.option("--cloud", hidden=True, expose_value=False)  # so that apply's line can be reused; state knows it
    @common.options(_approval, *extras, common.lock_timeout, common.where, common.formats)
    def command(targets: tuple[str, ...], name: str | None, yes: bool, purge: bool = False, **manner: Any) -> None:
        cap = common.cap_of(manner.pop("max_hourly_cost")) if mode == "start" else None

        def plan_and_apply() -> None:
            plan = plan_targets(targets, name, mode, refresh=not purge, lock_timeout=manner["lock_timeout"])
            with _reporting_bills(plan):
                plan = guards.with_cap(plan, cap)
                _present(plan)
                if not yes:
                    prompts.require_approval(plan)
                if purge:
                    destroy_or_purge(plan, manner)
                else:
                    _carry_out(plan, detach=True, **manner)

        _until_fresh(plan_and_apply)

    return command


destroy = _by_name("destroy", "Delete clusters, with their disks.", _abandon, _purge)
stop = _by_name("stop", "Power clusters off, and keep their disks.", _abandon)
start = _by_name(
    "start",
    "Power stopped clusters on. A job that the stop interrupted starts again.",
    _retry,
    keep_unreachable,
    common.cost_cap,
)


def _present(plan: Plan, lock_timeout: float = 0.0) -> None:
    """Shows the plan, unless another command is changing the state that it was made from."""
    store = Store(plan.state)
    for cluster in plan.clusters:
        if cluster.changes or not plan.changes:
            store.wait_until_free(cluster.name, lock_timeout)
    common.say(plan.diagnostics)
    common.echo_lines(plan_lines(reporting.plan_report(plan)), err=common.wants_json())


def _carry_out(plan: Plan, may_ask: bool = False, **manner: Any) -> None:
    names = [cluster.name for cluster in plan.clusters]
    try:
        with common.progress_view(len(names)) as view:
            api.apply(plan, allow_destroy=True, allow_interrupt=True, on_event=view, **manner)
    except MusterError as problem:
        if not (may_ask and prompts.agrees_to_overwrite(problem)):
            raise
        _carry_out(plan, **manner | {"allow_overwrite": True})
        return
    store = Store(plan.state)
    clusters = [reporting.cluster_status(state, None) for name in names if (state := store.read(name))]
    if common.wants_json():
        common.echo_json(reports.StatusReport(clusters=clusters, diagnostics=reporting.messages(plan.diagnostics)))
    elif plan.changes:
        alive = {cluster.name: cluster for cluster in clusters}
        common.echo_lines(_closing_line(name, alive.get(name)) for name in names)


def _closing_line(name: str, cluster: reports.ClusterStatus | None) -> str:
    return text.closing_line(cluster) if cluster else f"{name} is destroyed."
