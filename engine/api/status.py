"""status, of one store or of every store that this machine has applied in."""

import contextlib
import fnmatch
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from muster.engine.api import reporting
from muster.engine.api.reports import ClusterStatus, StatusReport
from muster.engine.api.selection import stored_clusters
from muster.engine.api.targets import PathLike, cluster_names, is_pattern, open_store
from muster.engine.apply.refresh import refreshed
from muster.engine.jobs import history
from muster.engine.observe.watcher import NodeReadings, Watcher
from muster.engine.state import known_clusters, locations, projects, purged_clusters, tracking
from muster.engine.state.known_clusters import KnownCluster
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.accelerators import nvidia_count
from muster.schemas.diagnostics import Diagnostic, MusterError, counted, did_you_mean, failure, note, warning
from muster.stacks import registry


def status(
    *targets: PathLike, state: PathLike | None = None, refresh: bool = False, all_stores: bool = False
) -> StatusReport:
    """Reports clusters, their nodes and their jobs. With no target, it reports all of them."""
    if all_stores:
        return _in_every_store(targets, state, refresh=refresh)
    store, states = stored_clusters(targets, state)
    diagnostics: list[Diagnostic] = []
    tracking.untrack_ended(store)
    for stored in states:
        locations.notice(store, stored)
    clusters = [_status(store, stored, diagnostics, refresh=refresh) for stored in states]
    if not clusters and (others := known_clusters.everything()):
        detail = f"This machine has applied {counted(len(others), 'cluster')} in other stores."
        diagnostics.append(note("Clusters elsewhere", detail, "See `muster status --all`."))
    return StatusReport(clusters=clusters, diagnostics=reporting.messages(diagnostics))


def _in_every_store(targets: Sequence[PathLike], state: PathLike | None, *, refresh: bool) -> StatusReport:
    """Reports all that this machine has applied. A store or cloud that cannot be asked is only a warning."""
    diagnostics: list[Diagnostic] = []
    _notice_stores_nearby(diagnostics)
    everything = known_clusters.everything()
    listed = [known.name for known in everything]
    names = [name for target in targets for name in _known_names(os.fspath(target), listed, state)]
    found = [_of_known(known, diagnostics, refresh=refresh) for known in everything if known.name in names or not names]
    return StatusReport(clusters=[*filter(None, found)], diagnostics=reporting.messages(diagnostics))


def _known_names(target: str, listed: Sequence[str], state: PathLike | None) -> list[str]:
    if target in listed:
        return [target]
    if Path(target).exists():
        return cluster_names([target], open_store(state, [target]))
    if is_pattern(target) and (matching := [name for name in listed if fnmatch.fnmatchcase(name, target)]):
        return matching
    fix = did_you_mean(target, listed) or "Leave out the name."
    raise failure("No such cluster", f'This machine knows of no "{target}".', fix)


def _notice_stores_nearby(diagnostics: list[Diagnostic]) -> None:
    for folder in projects.stores_below(projects.root_of(Path.cwd())):
        store = Store(str(folder))
        try:
            for state in store.states():
                locations.notice(store, state)
        except MusterError as problem:
            diagnostics += (replace(found, severity="warning") for found in problem.diagnostics)


def _of_known(known: KnownCluster, diagnostics: list[Diagnostic], *, refresh: bool) -> ClusterStatus | None:
    try:
        found = locations.locate(known)
    except MusterError as problem:
        diagnostics.append(_cannot_see(known, problem))
        return None
    if not found:
        return None
    try:
        report = _status(found.store, found.state, diagnostics, refresh=refresh)
    except MusterError as problem:
        diagnostics.append(_cannot_see(known, problem))
        report = reporting.cluster_status(found.state, None)
    address = found.store.real_location
    return replace(
        report,
        store=known.store if found.standing == "store_gone" else address,
        standing=found.standing,
        destroy_command=purged_clusters.destroy_command(known.name, address),
    )


def _cannot_see(known: KnownCluster, problem: MusterError) -> Diagnostic:
    why = problem.diagnostics[0]
    detail = f"{known.name}, in {known.store}, may still bill. {why.summary}: {why.detail}"
    return warning("Cannot see a cluster", detail, why.fix)


def _status(store: Store, state: ClusterState, diagnostics: list[Diagnostic], *, refresh: bool) -> ClusterStatus:
    locked_by = reporting.lock_holder(store, state.name)
    if not refresh and state.shares_home and (state.machines[0].id or state.is_ordered):  # it moves on by itself
        try:
            state = refreshed(store, state).state
            history.still_open(store, state)
        except MusterError as problem:
            why = problem.diagnostics[0]
            diagnostics.append(warning("Shown as last seen", f"{state.name}: {why.summary}. {why.detail}", why.fix))
    if not refresh and registry.open_catalog(state.cloud).is_billed:
        return reporting.detailed_status(state, locked_by, history.open_jobs(store, state), NodeReadings())
    with contextlib.closing(Watcher(store)) as watcher:
        seen = refreshed(store, state, watcher.logins)
        state = seen.state
        diagnostics += seen.diagnostics
        with_gpus = {m.id for m in state.members if refresh and nvidia_count(m.machine.shape.accelerators)}
        found = watcher.read_gpus(state, with_gpus)
        return reporting.detailed_status(state, locked_by, watcher.open_jobs(state), found)
