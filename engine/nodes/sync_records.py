"""A node's record of what it was sent, a cached copy that spares asking for it, and how the local files differ."""

import contextlib
import os
import posixpath
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import msgspec

from muster.engine.files.file_tree import DIGEST_LENGTH, FOLDER, FileTree, digest_of
from muster.engine.nodes.inspection import digest_in, shell_arrays
from muster.engine.nodes.node import Node
from muster.stacks.toolchain import cache_folder

Record = dict[str, str]
"""Paths and their hashes, for everything that a sync sends."""

HALF_SENT = "file:?"
_GONE = ""


def read_from(node: Node) -> Record:
    stored, *pending = node.call_bash("sync_record").split(b"\0")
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


class Difference:
    """What to send to a node and remove from it, by absolute path. Paths in `resent` go whatever its record says.

    `appended` counts the changes that were appended to the node's record, and is None if that is written anew.
    """

    def __init__(
        self, tree: FileTree, node: Node, old: Record, appended: int | None, resent: list[str], edited: tuple[str, ...]
    ) -> None:
        absolute = node.facts.absolute
        entries = {absolute(path): entry for path, entry in tree.for_nodes.items()}
        new = {path: entry.hash for path, entry in entries.items()}
        self.old, self.new, self.roots = old, new, [absolute(root) for root in tree.roots]
        self.repaired = set(map(absolute, edited))
        self.changes = {path: file_hash for path, file_hash in new.items() if old.get(path) != file_hash}
        self.changes |= dict.fromkeys(old.keys() - new.keys(), _GONE)
        forced = self.repaired.union(map(absolute, resent))
        self.sent = {path: entry for path, entry in entries.items() if path in forced or path in self.changes}
        self.obsolete = sorted(p for p in self.changes if p in old and kind_of(old[p]) != kind_of(new.get(p)))
        self.folders = [path for path in with_parents(self.sent) if new.get(path) == FOLDER]
        fits = appended is not None and appended + len(self.changes) < len(new)
        self.appended = (appended or 0) + len(self.changes) + 1 if fits else 0

    @cached_property
    def at_risk(self) -> list[str]:
        """The paths at which a file or link of the node's could be replaced or removed."""
        written = [path for path in self.sent if is_hashed(self.new[path])]
        removed = [path for path in self.obsolete if self.old[path] == HALF_SENT or is_hashed(self.old[path])]
        return list(dict.fromkeys([*written, *removed]))

    @cached_property
    def emptied(self) -> list[str]:
        """The folders that are to become files or links."""
        return [path for path in self.obsolete if self.old[path] == FOLDER and path in self.new]

    @cached_property
    def request(self) -> str:
        return shell_arrays(roots=self.roots, paths=self.at_risk, folders=self.folders, emptied=self.emptied)


def is_hashed(file_hash: str) -> bool:
    """Whether it holds a digest. A folder's does not, nor does that of a git object, which is named by its content."""
    return len(digest_in(file_hash)) == DIGEST_LENGTH


def kind_of(file_hash: str | None) -> str | None:
    return file_hash and file_hash.partition(":")[0].replace("program", "file")


def with_parents(paths: Iterable[str]) -> list[str]:
    found: set[str] = set()
    for path in paths:
        while path != "/" and path not in found:
            found.add(path)
            path = posixpath.dirname(path)
    return sorted(found)
