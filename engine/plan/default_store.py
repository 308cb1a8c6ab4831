"""The store that specs are planned against when none is named."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from muster.engine.plan.origins import project_root
from muster.engine.state import projects
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import MusterError, failure, listed


def default_address(paths: Sequence[Path]) -> str | None:
    """Returns the default store of these specs' project, or None if it is the current folder's too."""
    here = Path.cwd()
    folders = {path.resolve() if path.is_dir() else path.resolve().parent for path in paths}
    if folders <= {here}:
        return None
    own = projects.default_store(here)
    found = {_store_for(folder, own) for folder in folders}
    if len(found) > 1:
        detail = f"These specs belong to different stores: {listed(sorted(map(os.path.relpath, found)))}."
        raise failure("Several stores", detail, "Plan them apart, or name one in --state.")
    store = found.pop()
    return None if store == own else os.path.relpath(store)


def _store_for(folder: Path, own: Path) -> Path:
    """Returns the project's store, or the current folder's if the project's clusters were all applied there."""
    store = projects.default_store(folder)
    if store == own or projects.has_clusters(store):
        return store
    was_applied_here = any(source_of(state, own, folder).parent == folder for state in _states_in(own))
    return own if was_applied_here else store


def source_of(state: ClusterState, store: Path, folder: Path) -> Path:
    """Returns the file that a cluster came from: one beside its store, or else one in the project of `folder`."""
    beside = (projects.marked_root(store.parent) or store.parent) / state.origin.file
    return (beside if beside.exists() else project_root(folder / "spec") / state.origin.file).resolve()


def _states_in(store: Path) -> list[ClusterState]:
    with contextlib.suppress(MusterError):
        return Store(str(store)).states()
    return []
