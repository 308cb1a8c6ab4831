"""What a node says that it holds, and a copy here that spares asking it."""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec

from muster.engine.nodes.node import Node
from muster.stacks.toolchain import cache_folder

Record = dict[str, str]
"""Paths and their signatures, for everything that a sync sends."""

HALF_SENT = "file:?"
_GONE = ""


def digest_of(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()[:32]


def changes_between(old: Record, new: Record) -> Record:
    changed = {path: signature for path, signature in new.items() if old.get(path) != signature}
    return changed | dict.fromkeys(old.keys() - new.keys(), _GONE)


def read_from(node: Node) -> Record:
    stored, *pending = node.call("sync_record").split(b"\0")
    record: Record = {}
    for line in stored.split(b"\n"):
        with contextlib.suppress(msgspec.DecodeError):  # lost in a crash: it is sent again, and nothing is removed
            record |= msgspec.json.decode(line, type=Record)
    kept = {path: signature for path, signature in record.items() if signature != _GONE}
    return kept | {os.fsdecode(path): HALF_SENT for path in pending if path}


def recall(lineage: str, digest: str) -> Record | None:
    """The record that was last sent to this cluster from here, if it is the one with this digest."""
    with contextlib.suppress(OSError):
        if digest_of(encoded := _copy(lineage).read_bytes()) == digest:
            return msgspec.json.decode(encoded, type=Record)
    return None


def remember(lineage: str, encoded: bytes) -> None:
    with contextlib.suppress(OSError):
        _copy(lineage).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _copy(lineage).write_bytes(encoded)


def forget(lineage: str) -> None:
    with contextlib.suppress(OSError):
        _copy(lineage).unlink()


def _copy(lineage: str) -> Path:
    return cache_folder() / "synced" / lineage
