"""A node's record of what it was sent, a cached copy that spares asking for it, and how the local files differ."""

import contextlib
import posixpath
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import msgspec

from muster.engine.agent import sync_record
from muster.engine.agent.inspecting import Query
from muster.engine.agent.sync_record import GONE, HALF_SENT
from muster.engine.files.file_tree import DIGEST_LENGTH, FOLDER, FileTree, digest_of
from muster.engine.nodes.inspection import SharedArgument
from muster.engine.nodes.node import Node
from muster.stacks.toolchain import cache_folder

Record = dict[str, str]
"""Paths and their hashes, for everything that a sync sends."""


def read_from(node: Node) -> Record:
    return node.call(sync_record.read)


def read_cached(lineage: str, digest: str | None = None) -> Record | None:
    """Returns the record that was last sent to this cluster from here, if it has the digest that is given."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        encoded = _cache_file(lineage).read_bytes()
        if digest in (None, digest_of(encoded)):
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
        self, tree: FileTree, home: str, old: Record, appended: int | None, resent: list[str], edited: tuple[str, ...]
    ) -> None:
        self._home = home
        self.entries = {absolute(path, home): entry for path, entry in tree.for_nodes.items()}
        self.record = new = {path: entry.hash for path, entry in self.entries.items()}
        self.roots = [absolute(root, home) for root in tree.roots]
        self.repaired = {absolute(path, home) for path in edited}
        gone = old.keys() - new.keys()
        self.changes = {path: file_hash for path, file_hash in new.items() if old.get(path) != file_hash}
        self.changes |= dict.fromkeys(gone, GONE)
        forced = self.repaired.union(absolute(path, home) for path in resent)
        self.sent = {path: entry for path, entry in self.entries.items() if path in forced or path in self.changes}
        # A mount's own folder is in no record, but it too may become a file, or take the place of one.
        old_roots = _replaced_roots(gone, old, new)
        new_roots = [path for path in with_parents(self.roots) if path in gone and kind_of(old[path]) == "file"]
        self.old = old = old | dict.fromkeys(old_roots, FOLDER) if old_roots else old
        self.new = new = new | dict.fromkeys(new_roots, FOLDER) if new_roots else new
        touched = {*self.changes, *old_roots}
        self.obsolete = sorted(path for path in touched if path in old and kind_of(old[path]) != kind_of(new.get(path)))
        self.folders = [path for path in with_parents(self.sent) if self.record.get(path) == FOLDER]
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
    def reviewed(self) -> frozenset[str]:
        return frozenset((*self.at_risk, *self.folders))

    @cached_property
    def query(self) -> SharedArgument[Query]:
        """The inspection that a review needs. It is the same whatever the home is called."""

        def spelled(paths: Iterable[str]) -> list[str]:
            return sorted(map(self._from_home, paths))

        digests = {self._from_home(path): digest_in(self.old.get(path, "")) for path in self.at_risk}
        return SharedArgument(Query(spelled(self.roots), digests, spelled(self.folders), spelled(self.emptied)))

    def _from_home(self, path: str) -> str:
        return f"~{path.removeprefix(self._home)}" if f"{path}/".startswith(f"{self._home}/") else path


def _replaced_roots(gone: Iterable[str], old: Record, new: Record) -> list[str]:
    """Returns the folders that held synced files, are in no record, and lie at or below a new file or link."""
    unrecorded = [path for path in with_parents(gone) if path not in old]
    replaced = tuple(f"{path}/" for path in with_parents(unrecorded) if new.get(path, FOLDER) != FOLDER)
    return [path for path in unrecorded if f"{path}/".startswith(replaced)]


def absolute(path: str, home: str) -> str:
    return home + path[1:] if path.startswith("~") else path


def digest_in(file_hash: str) -> str:
    return file_hash.partition(":")[2]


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
