"""Where each cluster that this machine knows of is now."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from muster.engine.state import known_clusters, safe_copies, tracking
from muster.engine.state.blobs import STORE_MARKER
from muster.engine.state.known_clusters import KnownCluster
from muster.engine.state.lock import RECORDING
from muster.engine.state.model import ClusterState
from muster.engine.state.moved_marker import StateMoved
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError


@dataclass(frozen=True)
class Whereabouts:
    store: Store  # the one to act through
    state: ClusterState
    standing: Literal["stored", "store_gone", "purged"]


def notice(store: Store, state: ClusterState) -> None:
    """Takes note of a cluster that an earlier release applied, another home has changed, or whose project has moved."""
    if store.bucket:
        return
    known = tracking.record_of(state)
    if known and store.real_location in (known.store, str(known.safe_copy)):
        if tracking.is_ahead(state, known):
            tracking.track(store, state)
        return
    if known and ("://" in known.store or Path(known.store, STORE_MARKER).exists()):
        return
    if known and tracking.is_behind(state, known):
        with contextlib.suppress(MusterError):
            Transaction(store, state.name, RECORDING).close()  # which catches up
    else:
        tracking.track(store, state)


def locate(known: KnownCluster) -> Whereabouts | None:
    """None, and it leaves the list, if it was destroyed from another machine. Raises if its store cannot be read."""
    store = Store(known.store)
    if not safe_copies.copies_of_lost(Path(known.store)):
        try:
            state = store.read(known.name)
        except StateMoved as moved:
            store = Store(moved.forwarding.other_store)
            if (state := store.read(known.name)) and state.lineage == known.lineage:
                tracking.track(store, state)
        if state and state.lineage == known.lineage:
            return Whereabouts(store, state, "purged" if known.purged else "stored")
        if tracking.ended_in(store, known):
            known_clusters.remove(known)
            return None
    copy = Store(str(known.safe_copy))
    if state := copy.read(known.name):
        return Whereabouts(copy, state, "store_gone")
    known_clusters.remove(known)
    return None
