"""The state commands, and force-unlock. Nothing here asks a cloud or a node."""

import os
from pathlib import Path

from muster.engine.api.reporting import cluster_status, lock_holder
from muster.engine.api.reports import ClusterStatus, HistoryEntry, HistoryReport, StatusReport, StoredDocument
from muster.engine.api.selection import stored_clusters
from muster.engine.api.targets import PathLike, open_cluster, open_store
from muster.engine.state import documents, moving, purged_clusters, repair
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import Diagnostic, failure

TARGET_PASSPHRASE = "MUSTER_TARGET_PASSPHRASE"


def state_init(*, state: PathLike | None = None) -> tuple[str, bool]:
    """Makes a bucket, or a prefix in one, a store. Returns its location, and whether it is new."""
    store = open_store(state)
    return store.location, store.initialise()


def state_list(*targets: PathLike, state: PathLike | None = None) -> StatusReport:
    """Reports clusters as they are stored. With no target, it reports all of them."""
    store, states = stored_clusters(targets, state)
    return StatusReport(clusters=[cluster_status(s, lock_holder(store, s.name)) for s in states], diagnostics=[])


def state_pull(name: PathLike, *, state: PathLike | None = None) -> bytes:
    """Returns one cluster's state document."""
    store, name = open_cluster(name, state)
    return documents.encode(store.require(name))


def state_history(name: PathLike, *, state: PathLike | None = None) -> HistoryReport:
    """Lists the documents that a cluster has had, even if it is destroyed."""
    store, name = open_cluster(name, state)
    current = repair.unless_damaged(store, name, store.read_document(name))
    document = current.as_document() if current else None  # an entry of format 1 has its manifests inline
    entries = [
        HistoryEntry(entry.name, entry.state.as_document() == document, _summary(entry.state))
        if entry.state
        else HistoryEntry(entry.name, False, None)
        for entry in repair.history(store, name)
    ]
    return HistoryReport(cluster=name, entries=entries, diagnostics=[])


def _summary(state: ClusterState) -> StoredDocument:
    members, job = state.members, state.job
    return StoredDocument(
        lineage=state.lineage,
        serial=state.serial,
        updated_at=state.updated_at,
        updated_by=state.updated_by,
        nodes=len(members),
        running_nodes=sum(member.running for member in members),
        job_number=job.number if job else None,
        job_status=job.status if job else None,
        unfinished=sorted(state.in_progress),
    )


def state_restore(
    name: PathLike, which: int | str, *, state: PathLike | None = None, force: bool = False, lock_timeout: float = 0.0
) -> ClusterStatus:
    """Makes a document from a cluster's history current, under a new serial. `which` is a serial or an entry."""
    stored = repair.restore(*open_cluster(name, state), str(which), force=force, lock_timeout=lock_timeout)
    return cluster_status(stored, None)


def state_push(
    file: PathLike, *, state: PathLike | None = None, force: bool = False, lock_timeout: float = 0.0
) -> ClusterStatus:
    """Makes the document in a file current."""
    return cluster_status(repair.push(open_store(state), Path(file), force=force, lock_timeout=lock_timeout), None)


def state_move(name: PathLike, to: PathLike, *, state: PathLike | None = None, lock_timeout: float = 0.0) -> str:
    """Moves a cluster, whole, to another store, and returns that store's location."""
    store, name = open_cluster(name, state)
    address = os.fspath(to)
    other = Store(address, TARGET_PASSPHRASE) if os.environ.get(TARGET_PASSPHRASE) else Store(address)
    moving.move(name, store, other, lock_timeout=lock_timeout)
    return other.location


def state_forget(name: PathLike, *, state: PathLike | None = None, force: bool = False) -> Diagnostic | None:
    """Takes a cluster out of its store, and keeps its keys elsewhere. Returns a warning of what may be left.

    In the store where they are kept, `force` drops them for good, and the result is None.
    """
    from muster.engine.apply import purge

    store, name = open_cluster(name, state)
    stored = store.require(name)
    if force and purged_clusters.holds(store, stored):
        with Transaction(store, name, "forget") as transaction:
            purge.forget_cluster(transaction)
        return None
    return purge.forget(store, stored.name, failure("Not destroyed", "The cloud was not asked."))


def force_unlock(lock_id: str, *, state: PathLike | None = None) -> str:
    """Removes a lock whose holder has gone, and returns its cluster's name."""
    store = open_store(state)
    if freed := [name for name in store.names() if store.lock(name).force(lock_id)]:
        return freed[0]
    raise failure("No such lock", f"No lock in {store.address} has the id {lock_id}.", "`muster status` shows locks.")
