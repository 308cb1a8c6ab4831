"""Puts local files where later commands and the nodes find them: in the spec's buckets, and in the store's snapshot."""

from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from muster.engine.changes import ScriptChange
from muster.engine.cluster import Cluster
from muster.engine.events import Progress, Report
from muster.engine.files import archive, snapshots
from muster.engine.files.file_tree import FileTree, in_bucket
from muster.engine.plans import ClusterPlan
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import counted
from muster.stacks.provider import HasBuckets


def upload_to_buckets(
    cluster: Cluster, plan: ClusterPlan, transaction: Transaction, tree: FileTree, report: Report
) -> None:
    """Uploads the sources that have changed. Nothing is ever deleted from a bucket.

    Those for the spec's `stores` are left to the mount step, which has their keys.
    """
    if not (plan.change("sync") or plan.change("bucket")):
        return
    state = transaction.state
    keyed = tuple(f"{bucket.store}://{bucket.name}/" for bucket in plan.spec.keyed_buckets)
    in_buckets = (url for url in tree.manifest if in_bucket(url) and not url.startswith(keyed))
    sendable = (url for url in in_buckets if url not in tree.leftovers)
    wanted = {url: tree.manifest[url] for url in sendable if not tree.manifest[url].startswith("link")}
    entries = {url: tree.entries[url] for url in wanted if plan.resends_files or state.uploaded.get(url) != wanted[url]}
    if entries and isinstance(cluster.provisioner, HasBuckets):
        if changed := next((entry for entry in entries.values() if not archive.is_unchanged(entry)), None):
            raise archive.changed_since_plan(changed.source)
        report(Progress(state.name, None, "upload", "started", counted(len(entries), "file")))
        cluster.provisioner.upload(state.identity, {url: entry.source for url, entry in entries.items()})
        report(Progress(state.name, None, "upload", "done"))
    kept = {url: version for url, version in state.uploaded.items() if url.startswith(keyed)}
    transaction.stage(replace(state, uploaded=kept | wanted))


def store_snapshot(
    cluster: Cluster, plan: ClusterPlan, transaction: Transaction, tree: FileTree, scratch: Callable[[], Path]
) -> None:
    """Stores the files of a cluster that may have to be repaired or recovered without them."""
    if not ((plan.spec.detach or cluster.catalog.may_preempt(plan.spec)) and plan.spec.mounts):
        return
    sends_git = any(change.type == "sync" or isinstance(change, ScriptChange) for change in plan.changes)
    if sends_git or not snapshots.has(transaction, tree):
        snapshots.keep(transaction, cluster.read_keys(), tree, scratch(), anew=plan.resends_files)
