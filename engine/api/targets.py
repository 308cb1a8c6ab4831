"""Checks what a command was given, and resolves it to a store and to clusters."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from muster.engine.plan import default_store, origins
from muster.engine.state import projects
from muster.engine.state.store import Store
from muster.schemas.diagnostics import failure
from muster.schemas.settings import find_settings

PathLike = str | os.PathLike[str]


def check_keywords(function: str, given: Iterable[str], *known: str) -> None:
    """Raises TypeError for an unknown keyword, as Python does for a function that takes no `**keys`."""
    for key in given:
        if key not in known:
            raise TypeError(f"{function}() got an unexpected keyword argument {key!r}")


def pick(keys: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: keys[name] for name in names if name in keys}


def store_address(state: PathLike | None, near: Sequence[PathLike] = ()) -> str | None:
    """Chooses the store: `state`, or MUSTER_STATE, or the muster.toml of the first path that exists or of this folder.

    None stands for the default store of this folder's project.
    """
    if "" in near:  # which would stand for this folder, and so for all of its clusters
        raise failure("Empty argument", "A name or a path is empty.", "Check the variable that was to fill it in.")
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
