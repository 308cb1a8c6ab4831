"""Sends each node what differs from its own record, and removes only what that record lists."""

import base64
import os
import posixpath
import re
import shlex
import tempfile
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec

from muster.engine.plan.files import FOLDER, FileTree
from muster.engine.remote import sync_records
from muster.engine.remote.archive import Archive
from muster.engine.remote.fleet import PARALLEL
from muster.engine.remote.node import Facts, Node
from muster.engine.remote.sync_records import HALF_SENT, Record
from muster.engine.state.fingerprints import fingerprint
from muster.schemas.diagnostics import failure, listed

_ERASED_BY_A_BOOT = ("/tmp/", "/dev/shm/", "/run/", "/var/run/")
_TURN_TIMEOUT = 10
_SMALL = 1 << 20  # bytes, up to which a sync is one call


class _SyncId(NamedTuple):
    digest: str  # of the record, with its paths as the spec has them
    changes: str  # how many the node has noted since it last got a whole record
    token: str

    @classmethod
    def parse(cls, text: str) -> "_SyncId":
        return cls(*text.split("-")) if re.fullmatch(r"\w+-\d+-\w+", text) else cls("", "0", "")


@dataclass(frozen=True)
class _Delivery:
    id: str
    instructions: bytes
    archive: Archive
    roots: list[str]
    sent: int


class Sync:
    """Nodes that hold the same record share one archive."""

    def __init__(self, tree: FileTree, lineage: str) -> None:
        self._tree, self._lineage, self._token = tree, lineage, os.urandom(8).hex()
        self._scratch = tempfile.TemporaryDirectory(prefix="muster-", ignore_cleanup_errors=True)
        self._deliveries: dict[object, _Delivery] = {}
        self._turns: dict[object, threading.Lock] = {}
        self._building = threading.Lock()
        self._sending = threading.Semaphore(PARALLEL)

    def close(self) -> None:
        if self._deliveries:
            sync_records.remember(self._lineage, self._encoded)
        self._scratch.cleanup()

    def send(self, node: Node, everything: bool) -> int:
        """Returns how many of the files that count were sent."""
        facts = node.facts
        delivery = self._delivery_for(node, facts, everything)
        ids, roots = (delivery.id, facts.synced), delivery.roots
        with self._sending:
            if len(delivery.instructions) + delivery.archive.size <= _SMALL:
                packed = base64.b64encode(b"".join(delivery.archive)).decode()
                _refuse_blocked(
                    node, node.call("sync_at_once", *ids, os.fsdecode(delivery.instructions), packed, *roots)
                )
            else:
                _refuse_blocked(node, node.call("sync_prepare", *ids, stdin=[delivery.instructions]))
                node.call("sync_extract", delivery.id, *roots, stdin=delivery.archive)
                node.call("sync_commit", delivery.id)
        return delivery.sent

    @cached_property
    def _encoded(self) -> bytes:
        return msgspec.json.encode({path: entry.signature for path, entry in self._tree.for_nodes.items()})

    def _delivery_for(self, node: Node, facts: Facts, everything: bool) -> _Delivery:
        last = _SyncId.parse(facts.synced)
        # A node that is new, or was cut off in mid-sync, must say for itself what it holds.
        record = sync_records.read_from(node) if facts.half_synced or not last.digest else None
        holds = (last.digest, last.changes) if record is None else fingerprint(record)
        key = (holds, facts.home, facts.uid, facts.gid, node.member.host.edited)
        turn = self._turns.setdefault(key, threading.Lock())
        has_turn = turn.acquire(timeout=_TURN_TIMEOUT)  # one node's record serves for all, unless that node has died
        try:
            if key not in self._deliveries:
                old = self._record_of(node, last) if record is None else record
                with self._building:
                    if key not in self._deliveries:
                        noted = int(last.changes) if record is None and old else None
                        self._deliveries[key] = self._build(node, old, noted, everything)
            return self._deliveries[key]
        finally:
            if has_turn:
                turn.release()

    def _record_of(self, node: Node, last: _SyncId) -> Record:
        if (recalled := sync_records.recall(self._lineage, last.digest)) is None:
            return sync_records.read_from(node)
        absolute = node.facts.absolute
        return {absolute(path): signature for path, signature in recalled.items()}

    def _build(self, node: Node, old: Record, noted: int | None, everything: bool) -> _Delivery:
        """`noted` counts the changes in the node's record, and is None if that is to be written anew."""
        absolute = node.facts.absolute
        entries = {absolute(path): entry for path, entry in self._tree.for_nodes.items()}
        new = {path: entry.signature for path, entry in entries.items()}
        forced = entries.keys() if everything else set(map(absolute, node.member.host.edited))
        sent = {path: entry for path, entry in entries.items() if path in forced or old.get(path) != entry.signature}
        changes = sync_records.changes_between(old, new)
        obsolete = sorted(path for path in changes if path in old and _kind(old[path]) != _kind(new.get(path)))
        noted = noted + len(changes) + 1 if noted is not None and noted + len(changes) < len(new) else 0
        roots = [absolute(root) for root in self._tree.roots]
        arrays = {
            "roots": roots,
            "guards": [path for path in with_parents(obsolete) if old.get(path) == FOLDER],
            "old_files": [path for path in obsolete if _kind(old[path]) == "file"],
            "old_links": [path for path in obsolete if _kind(old[path]) == "link" or old[path] == HALF_SENT],
            "old_folders": sorted((path for path in obsolete if old[path] == FOLDER), reverse=True),
            "folders": [path for path in with_parents(sent) if new.get(path) == FOLDER],
            "files": [path for path in sent if _kind(new[path]) == "file"],
            "links": [path for path in sent if _kind(new[path]) == "link"],
            "volatile": [p[1:] for p in (*self._tree.roots, *self._tree.entries) if p.startswith(_ERASED_BY_A_BOOT)],
            "record": ["\n" * bool(noted) + msgspec.json.encode(changes if noted else new).decode()],
        }
        instructions = "".join(f"{name}=({shlex.join(paths)})\n" for name, paths in arrays.items())
        packed = Path(self._scratch.name, f"{len(self._deliveries)}.tar")
        try:
            archive = Archive(packed, sent, (node.facts.uid, node.facts.gid))
        except OSError as problem:
            detail = f"{problem.filename or packed}: {problem.strerror or problem}."
            raise failure(
                "Cannot pack the files", detail, "If the disk is full, point TMPDIR at a larger one."
            ) from None
        own_id = "-".join(_SyncId(sync_records.digest_of(self._encoded), str(noted), self._token))
        return _Delivery(
            own_id, os.fsencode(instructions), archive, roots, sum(entry.counts for entry in sent.values())
        )


def _refuse_blocked(node: Node, listing: bytes) -> None:
    if blocked := listing.split(b"\0")[:-1]:
        detail = f"Rank {node.rank}: {listed(map(os.fsdecode, blocked))} was not put there by muster, and is kept."
        fix = f"Move it away (`muster ssh NAME --rank {node.rank}`), or ignore that path here."
        raise failure("A path is in the way of the sync", detail, fix)


def _kind(signature: str | None) -> str | None:
    return signature and signature.partition(":")[0].replace("program", "file")


def with_parents(paths: Iterable[str]) -> list[str]:
    found: set[str] = set()
    for path in paths:
        while path != "/" and path not in found:
            found.add(path)
            path = posixpath.dirname(path)
    return sorted(found)
