"""Reads the clusters that a command which only looks was given."""

import os
from collections.abc import Sequence

from muster.engine.api.targets import PathLike, open_clusters
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store


def stored_clusters(targets: Sequence[PathLike], state: PathLike | None) -> tuple[Store, list[ClusterState]]:
    """Returns the store and the targets' clusters, or all of its own. A folder's destroyed ones are left out."""
    store, names = open_clusters(targets, state)
    if not targets:
        return store, store.states()
    given = {os.fspath(target) for target in targets}
    states = [store.require(name) if name in given else store.read(name) for name in names]
    if not any(states):
        raise store.no_such_cluster(names[0])
    return store, [*filter(None, states)]
