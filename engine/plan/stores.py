"""The store that specs are planned against when none is named, and clusters of their names in other stores."""

import contextlib
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from muster.engine.plan.origins import project_root
from muster.engine.state import known_clusters, projects
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, error, failure, listed, warning
from muster.schemas.loader import SpecFile


def default_address(paths: Sequence[Path]) -> str | None:
    """The default store of the project that holds these specs or folders. None if it is the current folder's too."""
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


def namesakes(file: SpecFile, store: Store) -> Iterator[Diagnostic]:
    """For a cluster that the default store does not have: finds one of its name that this project has elsewhere."""
    name, folder = file.spec.name, file.path.resolve().parent
    root = projects.root_of(folder)
    above = (each / projects.STORE_NAME for each in (*folder.parents, Path.cwd()))
    seen = {store.real_location}
    for other in (*projects.stores_below(root), *filter(projects.is_store, above)):
        if str(other) in seen:
            continue
        seen.add(str(other))
        is_projects = projects.shared_root(other.parent) == root
        for state in _states_in(other):
            if state.name == name and (is_projects or _source_of(state, other, folder) == file.path.resolve()):
                address = shlex.quote(os.path.relpath(other))
                detail = f"This project already has a {name}, in {address}, and would pay for a second."
                move = f"muster state push {name} --state {address} --to {shlex.quote(store.address)}"
                yield error("Cluster is in another store", detail, f"Pass --state {address}, or move it: {move}")
    for known in known_clusters.everything():
        if (known.name, known.project) == (name, str(root)) and known.store not in seen:
            where = "that was purged" if known.purged else f"in {known.store}"
            detail = f"This project has a {name} {where}, and this would be a second."
            yield warning("A cluster of this name exists", detail, "See `muster status --all`.")


def _store_for(folder: Path, own: Path) -> Path:
    """A project with no clusters of its own keeps using the current folder's store, if its specs were applied there."""
    store = projects.default_store(folder)
    if store == own or projects.has_clusters(store):
        return store
    was_applied_here = any(_source_of(state, own, folder).parent == folder for state in _states_in(own))
    return own if was_applied_here else store


def _source_of(state: ClusterState, store: Path, folder: Path) -> Path:
    """The file that a cluster came from: one beside its store, or else one in the project of `folder`."""
    beside = (projects.marked_root(store.parent) or store.parent) / state.origin.file
    return (beside if beside.exists() else project_root(folder / "spec") / state.origin.file).resolve()


def _states_in(store: Path) -> list[ClusterState]:
    with contextlib.suppress(MusterError):
        return Store(str(store)).states()
    return []
