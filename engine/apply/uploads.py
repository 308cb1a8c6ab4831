"""Sends a spec's local sources to their buckets. Nothing is ever deleted from a bucket."""

from muster.engine.events import Progress, Report
from muster.engine.files import archive
from muster.engine.files.file_tree import FileTree, in_bucket
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import counted
from muster.stacks.provider import Backend, HasBuckets


def upload(transaction: Transaction, backend: Backend, tree: FileTree, report: Report, *, everything: bool) -> None:
    state = transaction.state
    sendable = (url for url in tree.manifest if in_bucket(url) and url not in tree.leftovers)
    wanted = {url: tree.manifest[url] for url in sendable if not tree.manifest[url].startswith("link")}
    entries = {url: tree.entries[url] for url in wanted if everything or state.uploaded.get(url) != wanted[url]}
    if entries and isinstance(backend, HasBuckets):
        if changed := next((entry for entry in entries.values() if not archive.is_unchanged(entry)), None):
            raise archive.changed_since_plan(changed.source)
        report(Progress(state.name, None, "upload", "started", counted(len(entries), "file")))
        backend.upload(state.identity, {url: entry.source for url, entry in entries.items()})
        report(Progress(state.name, None, "upload", "done"))
    transaction.update(uploaded=wanted)
