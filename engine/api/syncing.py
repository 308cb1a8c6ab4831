"""sync, which sends the files and runs nothing."""

import dataclasses
from pathlib import Path
from typing import Any

from muster.engine.api import sync_watch
from muster.engine.api.planning import LOAD_KEYWORDS
from muster.engine.api.sync_sending import SyncTarget, check_spec, send
from muster.engine.api.targets import PathLike, check_keywords, open_clusters, open_store, store_address
from muster.engine.apply.options import Options
from muster.engine.events import Progress, Report, ignore
from muster.engine.nodes.logins import Logins
from muster.engine.plan import local_files, origins
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, collecting, failure, raise_errors


def sync(
    target: PathLike,
    *,
    state: PathLike | None = None,
    watch: bool = False,
    allow_overwrite: bool = False,
    lock_timeout: float = 0.0,
    on_event: Report = ignore,
    **overrides: Any,
) -> list[str]:
    """Sends the local files to the clusters that a name, a path or a pattern stands for. Returns those that got any.

    It changes no machine, and starts or ends no script. It takes the keywords of `load`, and applies none of them.
    With `watch` it sends each change, tells `on_event` of failures, and ends only by an exception.
    """
    check_keywords("sync", overrides, *LOAD_KEYWORDS)
    given = overrides.get("name")
    store, names = (open_store(state, [target]), [given]) if given else open_clusters([target], state)
    address = store_address(state, [target])
    states = [store.require(name) for name in names]
    if not (states := [stored for stored in states if stored.spec.mounts]):
        detail = f"{target} was applied with no local workdir or file_mounts."
        raise failure("Nothing to sync", detail, "Add one to the spec, and run `muster apply`.")
    found = [(SyncTarget(s.name, _spec_path(Path(target), s, store), address, overrides), s) for s in states]
    options = Options(allow_overwrite=allow_overwrite, lock_timeout=lock_timeout)
    if watch:
        sync_watch.watch(found, options, on_event)
    sent, problems = [], list[Diagnostic]()
    for each, stored in found:
        with collecting(problems), Logins() as logins:
            if _sync_once(each, stored, dataclasses.replace(options, store=store, logins=logins), on_event):
                sent.append(each.name)
    raise_errors(problems)
    return sent


def _sync_once(target: SyncTarget, state: ClusterState, options: Options, report: Report) -> bool:
    file = check_spec(target, state, options.store_at(target.address))
    tree = local_files.scan_as_applied(state, target.spec_path)
    tree.diagnostics = list(map(file.document.locate, tree.diagnostics))
    if was_sent := send(target, state, tree, options, report):
        for found in tree.diagnostics:
            report(found)
    else:
        report(Progress(target.name, None, "sync", "done", "up to date"))
    return was_sent


def _spec_path(target: Path, state: ClusterState, store: Store) -> Path:
    """Returns the file that was given, or else the one that the cluster was applied from."""
    if target.is_file() and str(target) != state.name:
        return target
    if target.is_dir() and str(target) != state.name:
        beside = origins.root_above(target.resolve()) / state.origin.file
        if beside.is_file():
            return beside
    if found := local_files.spec_path_here(state, store):
        return found
    detail = f"{state.name} was applied from {state.origin.file}, of a project that is not here."
    raise failure("Its files are not here", detail, "Run this in that project, or give the spec's path.")
