"""Gives nodes the snapshot of a submitted job's files. Each is sent only the contents that it has nowhere."""

import os
from functools import cached_property

from muster.engine.agent import snapshots
from muster.engine.agent.snapshots import Snapshot
from muster.engine.agent.sync_record import GONE
from muster.engine.agent.unpacking import File
from muster.engine.files.file_tree import Entry, FileTree
from muster.engine.files.pack import Pack
from muster.engine.nodes import sync_records, tasks
from muster.engine.nodes.inspection import SharedArgument
from muster.engine.nodes.node import Node
from muster.engine.nodes.sources import Source
from muster.schemas.diagnostics import failure


class JobFiles:
    def __init__(self, tree: FileTree, workdir: str, lineage: str) -> None:
        start = len(workdir) + 1
        self._entries = {path[start:]: entry for path, entry in tree.entries.items() if path.startswith(f"{workdir}/")}
        self._manifest = {path: entry.hash for path, entry in self._entries.items()}
        self._workdir, self._lineage, self._token = workdir, lineage, os.urandom(8).hex()
        self._pack, self._packing = Pack(), tasks.Lock()
        self.id = snapshots.id_of(self._manifest)
        self.most_sent = 0  # files, to any one node

    def close(self) -> None:
        self._pack.close()

    def send(self, node: Node, in_use: list[str]) -> None:
        """Leaves the snapshot on a node. `in_use` are those of the jobs that have yet to start."""
        missing = node.call(snapshots.prepare, self._as_changes.for_node(node), in_use)
        if missing is None:  # another machine has synced since this one did
            missing = node.call(snapshots.prepare, self._as_whole.for_node(node), in_use)
        if not missing:
            return
        entries = {snapshots.object_name(path, self._manifest[path]): self._entries[path] for path in missing}
        links = {name: os.readlink(e.source) for name, e in entries.items() if e.hash.startswith("link")}  # noqa: PTH115
        with self._packing:
            files = tasks.in_thread(lambda: self._packed({n: e for n, e in entries.items() if n not in links}))
        self.most_sent = max(self.most_sent, sum(entry.counts for entry in entries.values()))
        listed = SharedArgument(files)

        def once() -> None:
            source = node.offer(Source(f"{self._token}-{self._pack.size}", self._pack.size, self._pack.read))
            node.stream(lambda *output: None, snapshots.receive, listed.for_node(node), source, links)

        node.persist(once, lambda: len(self._pack.served))

    @cached_property
    def _as_changes(self) -> SharedArgument[Snapshot]:
        synced = snapshots.inside(sync_records.read_cached(self._lineage) or {}, self._workdir)
        changes = {path: file_hash for path, file_hash in self._manifest.items() if synced.get(path) != file_hash}
        changes |= dict.fromkeys(synced.keys() - self._manifest.keys(), GONE)
        return SharedArgument(Snapshot(self.id, self._workdir, changes, is_whole=not synced))

    @cached_property
    def _as_whole(self) -> SharedArgument[Snapshot]:
        return SharedArgument(Snapshot(self.id, self._workdir, self._manifest, is_whole=True))

    def _packed(self, entries: dict[str, Entry]) -> list[File]:
        self._pack.add(entries.values())
        files = []
        for name, entry in entries.items():
            at = self._pack.place_of(entry)
            if not at or not (snapshots.is_git_object(entry.hash) or at.digest == name):
                detail = f"{os.path.relpath(entry.source)} changed while it was being sent."
                raise failure("The files keep changing", detail, "Submit again.")
            files.append(File(at.start, at.size, name, at.mode, at.digest))
        return sorted(files)
