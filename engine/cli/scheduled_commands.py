"""drift and recover: the commands that run on a schedule."""

from pathlib import Path

import click

from muster.engine import api
from muster.engine.apply import bills
from muster.engine.cli import applying, common
from muster.engine.cli.planning import CHANGES_EXIT_STATUS
from muster.engine.events import Report
from muster.engine.plan import gather, guards, origins
from muster.engine.plan.model import Plan
from muster.engine.state.lock import Locked
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.engine.views import reporting, reports, text
from muster.schemas.diagnostics import Diagnostic, MusterError, failure, has_errors, note
from muster.schemas.loader import claimed_name, specs_in
from muster.stacks import registry


@click.command()
@click.argument("targets", nargs=-1, metavar="[NAME|PATH]...")
@common.options(common.where, common.formats_for_review)
def drift(targets: tuple[str, ...]) -> int:
    """Compare the live world with state, and write nothing. Exits 2 for drift, and 1 if it could not look."""
    from muster.engine.observe import drift_report

    address = common.store_address(targets)
    store = Store(address)
    states = store.states()
    if guards.in_ci() and not (address or states):
        raise failure("No store named", "A new runner's default store is always empty.", "Set MUSTER_STATE.")
    paths = [Path(target) for target in targets if not store.read(target)]
    paths = [path for path in paths if path.exists() or origins.from_folder(path, states)]
    folders = [path for path in paths if not path.is_file()]
    files = [file for path in paths for file in (specs_in(path) if path in folders else [path])]
    names = [store.require(target).name for target in targets if Path(target) not in paths]
    names += (name for file in files for name in origins.names_from(file, states))
    abandoned, doubts = origins.orphans(store, folders, {*names, *map(claimed_name, files)})
    names += (state.name for folder in folders for state in origins.from_folder(folder, states))
    if not targets:
        root = origins.project_root(Path("here"))
        names = [state.name for state in states]
        own = (state for state in states if state.name == state.origin.claimed)
        files = [root / state.origin.file for state in own if (root / state.origin.file).is_file()]
    surveys, diagnostics = drift_report.survey_all(store, list(dict.fromkeys(names)))
    diagnostics += (*drift_report.unapplied(store, files, states, abandoned), *doubts)
    result = reporting.drift_report([(found.state.name, found.findings) for found in surveys], diagnostics)
    common.show(result, text.drift_lines)
    return 1 if has_errors(diagnostics) else CHANGES_EXIT_STATUS if result.findings else 0


@click.command()
@click.argument("names", nargs=-1)
@click.option("--budget", type=click.IntRange(0), default=20, help="How often one task may come back. Default: 20.")
@common.options(applying.keep_unreachable, common.cost_cap, common.lock_timeout, common.where, common.formats)
def recover(
    names: tuple[str, ...], budget: int, max_hourly_cost: float | None, lock_timeout: float, keep_unreachable: bool
) -> None:
    """Bring preempted spot jobs back, as they were last applied. It reads no spec."""
    from muster.engine.nodes.fleet import in_parallel, succeeded
    from muster.engine.observe import recording
    from muster.engine.plan.recovery import OutOfRetries, plan_recovery, plan_stopping_survivors

    address = common.store_address()
    store = Store(address)
    states = [*map(store.require, names)] if names else store.states()
    on_spot = [state.name for state in states if state.spec.may_use_spot]

    def stop_survivors(state: ClusterState, view: Report) -> list[Diagnostic]:
        try:
            if not (stopping := plan_stopping_survivors(state, registry.open_catalog(state.cloud))):
                return []
            api.apply(gather.stored_plan([stopping], [], address), on_event=view)
        except MusterError as problem:
            return list(problem.diagnostics)
        return [note("Survivors stopped", f"No job will come back to {state.name} unasked. Its disks are kept.")]

    def prepare(name: str, view: Report) -> Plan | list[Diagnostic]:
        try:
            store.wait_until_free(name, lock_timeout)
        except Locked as held:  # whoever has it is looking after it
            return [note("Left alone", held.diagnostics[0].detail)]
        seen = recording.refreshed(store, store.require(name))
        if seen.warnings:
            raise MusterError(*(common.as_error(diagnostic) for diagnostic in seen.warnings))
        try:
            found = plan_recovery(seen.state, registry.open_catalog(seen.state.cloud), budget)
        except OutOfRetries as problem:
            bills.attach(problem, stop_survivors(seen.state, view))
            raise
        if found is None or isinstance(found, Diagnostic):
            return [found] if found else []
        return guards.with_cap(gather.stored_plan([found], [], address), common.cap_of(max_hourly_cost))

    def bring_back(name: str, view: Report) -> list[Diagnostic]:
        with bills.reported_on_failure(store, [name], live=True):
            if not isinstance(plan := prepare(name, view), Plan):
                return plan
            api.apply(
                plan,
                allow_destroy=True,
                allow_interrupt=True,
                detach=True,
                keep_unreachable=keep_unreachable,
                on_event=view,
            )
        return [note("Recovered", f"The job of {name} is running again.")]

    with bills.reported_on_failure(store, on_spot):
        with common.progress_view(len(on_spot)) as view:
            results = in_parallel(on_spot, lambda name: bring_back(name, view))
        diagnostics = [diagnostic for result in results if isinstance(result, list) for diagnostic in result]
        common.say(diagnostics)
        succeeded(results)
    clusters = [reporting.cluster_status(state, None) for name in on_spot if (state := store.read(name))]
    if common.wants_json():
        common.echo_json(reports.StatusReport(clusters=clusters, diagnostics=reporting.messages(diagnostics)))
    else:
        common.echo_lines(map(text.closing_line, clusters) if clusters else ["No spot clusters."])
