"""status --watch, which reports the same clusters again and again."""

import contextlib
import fnmatch
import os
import time
from collections.abc import Generator, Sequence

from msgspec.structs import replace

from muster.engine.api import reporting
from muster.engine.api.reports import ClusterStatus, StatusReport
from muster.engine.api.selection import stored_clusters
from muster.engine.api.targets import PathLike, is_pattern
from muster.engine.apply.refresh import refreshed
from muster.engine.nodes.tasks import Lock, in_parallel
from muster.engine.observe.watcher import Watcher
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, failure, warning

_MAX_PARALLEL = 8
_LONGEST_INTERVAL = 86400


def watch_status(
    *targets: PathLike, state: PathLike | None = None, interval: float = 2.0
) -> Generator[StatusReport, None, None]:
    """Yields a report at once, and another `interval` seconds after each, until it is closed.

    Only the first can raise. After that, what cannot be seen is a warning in the report.
    """
    if not 0 < interval <= _LONGEST_INTERVAL:
        raise failure("Invalid interval", "It must be more than 0, and at most a day.", "Write it like 5s.")
    store, states = stored_clusters(targets, state)
    names = [stored.name for stored in states]
    patterns = [os.fspath(target) for target in targets if is_pattern(os.fspath(target))] if targets else ["*"]
    watchers: dict[str, Watcher] = {}
    diagnostics: list[Diagnostic] = []
    try:
        while True:
            for name in watchers.keys() - {stored.name for stored in states}:
                watchers.pop(name).close()
            watchers.update({stored.name: Watcher(store) for stored in states if stored.name not in watchers})
            yield _report(store, states, watchers, diagnostics)
            time.sleep(interval)
            try:
                states, diagnostics = _read_again(store, names, patterns), []
            except MusterError as problem:
                diagnostics = [replace(found, severity="warning") for found in problem.diagnostics]
    finally:
        for watcher in watchers.values():
            watcher.close()


def _read_again(store: Store, names: Sequence[str], patterns: Sequence[str]) -> list[ClusterState]:
    """Returns those of the clusters that still exist, and any new one that a pattern matches."""
    if not patterns:
        return [state for state in store.blobs.map(store.read_without_manifests, names) if state]
    states = store.states()
    return [s for s in states if s.name in names or any(fnmatch.fnmatchcase(s.name, each) for each in patterns)]


def _report(
    store: Store, states: Sequence[ClusterState], watchers: dict[str, Watcher], diagnostics: Sequence[Diagnostic]
) -> StatusReport:
    gate = Lock(_MAX_PARALLEL)

    def look(stored: ClusterState) -> tuple[ClusterStatus, list[Diagnostic]]:
        with gate:
            return _look(store, stored, watchers[stored.name])

    clusters, found = [], list(diagnostics)
    for stored, result in zip(states, in_parallel(states, look), strict=True):
        if isinstance(result, MusterError):
            why = result.diagnostics[0]
            detail = f"{stored.name} is shown as it is stored. {why.summary}: {why.detail}"
            result = reporting.cluster_status(stored, None), [warning("Cannot see a cluster", detail, why.fix)]
        clusters.append(result[0])
        found += result[1]
    return StatusReport(clusters=clusters, diagnostics=reporting.messages(found))


def _look(store: Store, stored: ClusterState, watcher: Watcher) -> tuple[ClusterStatus, list[Diagnostic]]:
    locked_by = reporting.lock_holder(store, stored.name)
    seen = watcher.observe(stored)
    if watcher.has_news:
        with contextlib.suppress(MusterError):  # whoever may not write the store can still watch
            seen = refreshed(store, stored, watcher.logins)
    found = watcher.read_gpus(seen.state, {member.id for member in seen.state.members})
    return reporting.detailed_status(seen.state, locked_by, watcher.open_jobs(seen.state), found), seen.diagnostics
