"""A node's record of what it was sent, and a cached copy here that spares asking for it."""

import contextlib
import os
from pathlib import Path

import msgspec

from muster.engine.files.file_tree import digest_of
from muster.engine.nodes.node import Node
from muster.stacks.toolchain import cache_folder

Record = dict[str, str]
"""Paths and their hashes, for everything that a sync sends."""

HALF_SENT = "file:?"
_GONE = ""


def changes_between(old: Record, new: Record) -> Record:
    changed = {path: file_hash for path, file_hash in new.items() if old.get(path) != file_hash}
    return changed | dict.fromkeys(old.keys() - new.keys(), _GONE)


def read_from(node: Node) -> Record:
    stored, *pending = node.call("sync_record").split(b"\0")
    record: Record = {}
    for line in stored.split(b"\n"):
        with contextlib.suppress(msgspec.DecodeError):  # lost in a crash: it is sent again, and nothing is removed
            record |= msgspec.json.decode(line, type=Record)
    kept = {path: file_hash for path, file_hash in record.items() if file_hash != _GONE}
    return kept | {os.fsdecode(path): HALF_SENT for path in pending if path}


def read_cached(lineage: str, digest: str) -> Record | None:
    """Returns the record that was last sent to this cluster from here, if it has this digest."""
    with contextlib.suppress(OSError):
        if digest_of(encoded := _cache_file(lineage).read_bytes()) == digest:
            return msgspec.json.decode(encoded, type=Record)
    return None


def write_cached(lineage: str, encoded: bytes) -> None:
    with contextlib.suppress(OSError):
        _cache_file(lineage).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _cache_file(lineage).write_bytes(encoded)


def delete_cached(lineage: str) -> None:
    with contextlib.suppress(OSError):
        _cache_file(lineage).unlink()


def _cache_file(lineage: str) -> Path:
    return cache_folder() / "synced" / lineage
