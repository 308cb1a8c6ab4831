"""drift, which compares the live machines and the specs with stored state."""

import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from muster.engine.api import reporting
from muster.engine.api.reports import DriftReport, Finding
from muster.engine.api.targets import PathLike, cluster_names, is_pattern, store_address
from muster.engine.nodes.tasks import in_parallel
from muster.engine.observe.survey import survey
from muster.engine.observed import Observed
from muster.engine.plan import gather, origins
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, counted, error, failure, note, warning
from muster.schemas.loader import claimed_name, load_specs, specs_in
from muster.schemas.settings import in_ci
from muster.schemas.spec import Overrides

_MAX_PARALLEL = 8


def drift(*targets: PathLike, state: PathLike | None = None) -> DriftReport:
    """Compares the live machines with state, and writes nothing. With no target, it checks the whole store."""
    address = store_address(state, targets)
    store = Store(address)
    states = store.states()
    if in_ci() and not (address or states):
        raise failure("No store named", "A new runner's default store is always empty.", "Set MUSTER_STATE.")
    given = [os.fspath(target) for target in targets]
    paths = [Path(target) for target in given if not store.read(target)]
    paths = [path for path in paths if path.exists() or origins.from_folder(path, states)]
    folders = [path for path in paths if not path.is_file()]
    files = [file for path in paths for file in (specs_in(path) if path in folders else [path])]
    named = [target for target in given if Path(target) not in paths]
    names = cluster_names([target for target in named if is_pattern(target)], store)
    names += (store.require(target).name for target in named if not is_pattern(target))
    names += (name for file in files for name in origins.names_from(file, states))
    abandoned, doubts = origins.orphans(store, folders, {*names, *map(claimed_name, files)})
    names += (stored.name for folder in folders for stored in origins.from_folder(folder, states))
    if not targets:
        root = origins.project_root(Path("here"))
        names = [stored.name for stored in states]
        own = (root / stored.origin.file for stored in states if stored.name == stored.origin.claimed)
        files = [file for file in own if file.is_file()]
    surveys, diagnostics = _survey_all(store, list(dict.fromkeys(names)))
    diagnostics += (*_unapplied(store, files, states, abandoned), *doubts)
    findings = [
        Finding(each.subject, found.state.name, each.kind, each.expected, each.actual, each.hourly_cost, each.advice)
        for found in surveys
        for each in found.findings
    ]
    checked = [found.state.name for found in surveys]
    return DriftReport(checked=checked, findings=findings, diagnostics=reporting.messages(diagnostics))


def _survey_all(store: Store, names: Sequence[str]) -> tuple[list[Observed], list[Diagnostic]]:
    gate = threading.Semaphore(_MAX_PARALLEL)

    def look(name: str) -> Observed:
        with gate:
            stored = store.require(name)
            store.wait_until_free(name, 0)
            found = survey(store, stored)
            # What an apply does meanwhile would read as drift.
            store.wait_until_free(name, 0)
            if found.findings and store.require(name).basis() != stored.basis():
                raise failure("The cluster changed", f"{name} was changed while muster looked.", "Look again.")
            return found

    surveys, diagnostics = [], []
    for name, result in zip(names, in_parallel(names, look), strict=True):
        if isinstance(result, MusterError):
            diagnostics += [*result.diagnostics, error("Not checked", f"muster could not look at {name}.")]
        else:
            surveys.append(result)
            diagnostics += [*result.diagnostics, *_idle_warnings(result)]
    return surveys, list(dict.fromkeys(diagnostics))


def _idle_warnings(found: Observed) -> Iterator[Diagnostic]:
    state = found.state
    if state.autostopped:
        yield note("Stopped by autostop", f"{state.name} was idle. The next change starts it again.")
        if state.job and state.job.status == "ended":
            detail, fix = f"Only the disks of {state.name} know how its job ended.", "Start it to see."
            if not any(machine.id for machine in state.machines):
                detail, fix = f"The machines of {state.name} went before muster saw how its job ended.", ""
            yield warning("Outcome unknown", detail, fix)
    elif found.idle_seconds and state.hourly_cost != 0 and not state.spec.autostop:
        cost = "an unknown price" if state.hourly_cost is None else f"${state.hourly_cost:,.2f} an hour"
        hours, minutes = divmod(found.idle_seconds // 60, 60)
        idle = f"{hours} h {minutes} min" if hours else f"{minutes} min"
        detail = f"{state.name} has had no job for {idle}, at {cost}."
        yield warning("Machines are idle", detail, f"Run `muster stop {state.name}`, or set resources.autostop.")


def _unapplied(
    store: Store, files: Sequence[Path], states: Sequence[ClusterState], abandoned: Sequence[ClusterState]
) -> Iterator[Diagnostic]:
    """Warns of specs that differ from what was last applied, and of clusters whose spec has gone."""
    for orphan in abandoned:
        detail = f"{orphan.origin.file} is gone, and {orphan.name} still exists."
        yield warning("Spec not applied", detail, "Apply the folder, to destroy it.")
    by_name = {state.name: state for state in states}
    for path in files:
        try:
            specs, _ = load_specs([path], Overrides())
            plans = gather.plan_specs(specs, store.address).clusters
        except MusterError:
            plans = ()
        if not plans:
            detail = "It does not plan as it stands, so muster cannot tell whether it was applied."
            yield replace(warning("Spec not compared", detail, "See why with `muster plan`."), file=str(path))
        for plan in plans:
            state = by_name.get(plan.name)
            # `muster stop` does not count as a difference.
            spec = replace(plan.spec, power="stopped") if state and state.spec.power == "stopped" else plan.spec
            differs = not state or spec != state.spec or (plan.files != state.files and plan.change("sync"))
            if differs and plan.changes:
                detail = f"{plan.name} differs from it by {counted(len(plan.changes), 'change')}."
                yield replace(warning("Spec not applied", detail, "Apply it, or revert it."), file=str(path))
