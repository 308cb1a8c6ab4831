"""Resolves what a command was given to a store and to clusters."""

import os
from collections.abc import Sequence
from pathlib import Path

from muster.engine.plan import default_store, origins
from muster.engine.state import projects
from muster.engine.state.store import Store
from muster.schemas.settings import find_settings

PathLike = str | os.PathLike[str]


def store_address(state: PathLike | None, near: Sequence[PathLike] = ()) -> str | None:
    """Chooses the store: `state`, or MUSTER_STATE, or the muster.toml of the first path that exists or of this folder.

    None stands for the default store of this folder's project.
    """
    if state:
        return os.fspath(state)
    path = next((Path(item) for item in near if Path(item).exists()), Path())
    if named := find_settings(path if path.is_dir() else path.parent).state:
        return named
    default = default_store.default_address([path])
    return default if default and projects.is_store(Path(default)) else None


def open_store(state: PathLike | None, near: Sequence[PathLike] = ()) -> Store:
    return Store(store_address(state, near))


def cluster_names(targets: Sequence[PathLike], store: Store) -> list[str]:
    """Takes each target as a cluster's name or, failing that, as the spec or folder that clusters were applied from."""
    names = []
    for target in targets:
        if store.read(name := os.fspath(target)) or not Path(target).exists():
            names.append(name)
        else:
            names += origins.stored_names(Path(target), store)
    return names


def cost_cap(given: float | None) -> float | None:
    """Returns the cap for a command that reads no spec: the given one, or that of this folder's muster.toml."""
    return find_settings(Path()).max_hourly_cost if given is None else given
