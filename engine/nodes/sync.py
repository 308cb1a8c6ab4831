"""Sends each node what differs from its own record, and removes only what is still as that record lists it."""

import base64
import os
import re
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from muster.engine.files.archive import Archive
from muster.engine.files.file_tree import FOLDER, FileTree, digest_of
from muster.engine.nodes import sync_records, tasks
from muster.engine.nodes.access import PARALLEL
from muster.engine.nodes.inspection import shell_arrays
from muster.engine.nodes.node import Node
from muster.engine.nodes.sync_records import HALF_SENT, Difference, Record, kind_of, with_parents
from muster.engine.nodes.sync_review import Review
from muster.engine.state.fingerprints import fingerprint
from muster.schemas.diagnostics import MusterError, failure, listed

_ERASED_BY_A_BOOT = ("/tmp/", "/dev/shm/", "/run/", "/var/run/")
_LOCK_TIMEOUT = 10
_SMALL = 1 << 20  # bytes, up to which a sync is one call


class _SyncId(NamedTuple):
    digest: str  # of the record, with its paths as the spec has them
    changes: str  # how many the node has appended since it last got a whole record
    token: str

    @classmethod
    def parse(cls, text: str) -> "_SyncId":
        return cls(*text.split("-")) if re.fullmatch(r"\w+-\d+-\w+", text) else cls("", "0", "")


@dataclass(frozen=True)
class _Upload:
    id: str
    instructions: str
    archive: Archive
    guarded: list[str]
    sent: int


class Sync:
    """One apply's sync. Nodes with the same record share a difference, and an archive unless their reviews differ."""

    def __init__(self, tree: FileTree, lineage: str, resent: list[str]) -> None:
        self._tree, self._lineage, self._resent = tree, lineage, resent
        self._token = os.urandom(8).hex()
        self._scratch = tempfile.TemporaryDirectory(prefix="muster-", ignore_cleanup_errors=True)
        self._differences: dict[object, Difference] = {}
        self._uploads: dict[object, _Upload] = {}
        self._record_locks: dict[object, tasks.Lock] = {}
        self._building = tasks.Lock()
        self._sending = tasks.Lock(PARALLEL)

    def close(self) -> None:
        if self._uploads:
            sync_records.write_cached(self._lineage, self._encoded)
        self._scratch.cleanup()

    def difference_for(self, node: Node, edited: tuple[str, ...] = ()) -> Difference:
        facts = node.facts
        last = _SyncId.parse(facts.synced)
        # A node that is new, or was cut off in mid-sync, must say for itself what it holds.
        record = sync_records.read_from(node) if facts.half_synced or not last.digest else None
        holds = (last.digest, last.changes) if record is None else fingerprint(record)
        key = (holds, facts.home, facts.uid, facts.gid, edited)
        lock = self._record_locks.setdefault(key, tasks.Lock())
        has_lock = lock.acquire(timeout=_LOCK_TIMEOUT)  # one node's record serves all, unless that node has died
        try:
            if key not in self._differences:
                old = self._record_of(node, last) if record is None else record
                appended = int(last.changes) if record is None and old else None
                self._differences.setdefault(key, Difference(self._tree, node, old, appended, self._resent, edited))
            return self._differences[key]
        finally:
            if has_lock:
                lock.release()

    def send(self, node: Node, review: Review, last_id: str, copies: str) -> int | None:
        """Returns how many of the files that count were sent, or None if the node's have changed since the review."""
        upload, roots = self._upload_for(node, review), review.difference.roots
        own = {"copied": review.copied, "moved": review.moved, "adopted": review.adopted}
        stamps = review.seen.stamps_of(upload.guarded) if upload.guarded else ""
        instructions = f"stamps={stamps} copies={copies}\n{shell_arrays(**own)}{upload.instructions}"
        with self._sending:
            if len(instructions) + upload.archive.size <= _SMALL:
                packed = base64.b64encode(b"".join(upload.archive)).decode()
                refusal = node.call_bash("sync_at_once", upload.id, last_id, instructions, packed, *roots)
            elif not (refusal := node.call_bash("sync_prepare", upload.id, last_id, stdin=[os.fsencode(instructions)])):
                node.call_bash("sync_extract", upload.id, *roots, stdin=upload.archive)
                node.call_bash("sync_commit", upload.id)
        if refusal == b"changed\0":
            return None
        if refusal:
            raise in_the_way(node, [os.fsdecode(path) for path in refusal.split(b"\0")[:-1]])
        return upload.sent

    @cached_property
    def _encoded(self) -> bytes:
        return msgspec.json.encode({path: entry.hash for path, entry in self._tree.for_nodes.items()})

    def _record_of(self, node: Node, last: _SyncId) -> Record:
        if (cached := sync_records.read_cached(self._lineage, last.digest)) is None:
            return sync_records.read_from(node)
        return {node.facts.absolute(path): file_hash for path, file_hash in cached.items()}

    def _upload_for(self, node: Node, review: Review) -> _Upload:
        key = (review.difference, frozenset(review.matching | review.kept), review.unguarded)
        with self._building:
            if key not in self._uploads:
                self._uploads[key] = self._build(node, *key)
            return self._uploads[key]

    def _build(self, node: Node, difference: Difference, spared: frozenset[str], unguarded: frozenset[str]) -> _Upload:
        old, new, appended = difference.old, difference.new, difference.appended
        sent = {path: entry for path, entry in difference.sent.items() if path not in spared}
        obsolete = [path for path in difference.obsolete if path not in spared]
        guarded = [path for path in difference.at_risk if path not in unguarded]
        instructions = shell_arrays(
            roots=difference.roots,
            guarded=guarded,
            guards=[path for path in with_parents(obsolete) if old.get(path) == FOLDER],
            old_files=[path for path in obsolete if kind_of(old[path]) == "file"],
            old_links=[path for path in obsolete if kind_of(old[path]) == "link" or old[path] == HALF_SENT],
            old_folders=sorted((path for path in obsolete if old[path] == FOLDER), reverse=True),
            folders=difference.folders,
            files=[path for path in sent if kind_of(new[path]) == "file"],
            links=[path for path in sent if kind_of(new[path]) == "link"],
            volatile=[p[1:] for p in (*self._tree.roots, *self._tree.entries) if p.startswith(_ERASED_BY_A_BOOT)],
            record=["\n" + _json(difference.changes) if appended else _json(new)],
        )
        packed = Path(self._scratch.name, f"{len(self._uploads)}.tar")
        try:
            archive = Archive(packed, sent, (node.facts.uid, node.facts.gid))
        except OSError as problem:
            detail = f"{problem.filename or packed}: {problem.strerror or problem}."
            fix = "If the disk is full, point TMPDIR at a larger one."
            raise failure("Cannot pack the files", detail, fix) from None
        own_id = "-".join(_SyncId(digest_of(self._encoded), str(appended), self._token))
        return _Upload(own_id, instructions, archive, guarded, sum(entry.counts for entry in sent.values()))


def in_the_way(node: Node, paths: list[str]) -> MusterError:
    detail = f"Rank {node.rank}: {listed(paths)} was not put there by muster, and is kept."
    fix = f"Move it away (`muster ssh NAME --rank {node.rank}`), or ignore that path here."
    return failure("A path is in the way of the sync", detail, fix)


def _json(record: Record) -> str:
    return msgspec.json.encode(record).decode()
