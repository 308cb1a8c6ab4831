"""How a node's record differs from the local files."""

import posixpath
from collections.abc import Collection, Iterable
from functools import cached_property

from muster.engine.files.file_tree import DIGEST_LENGTH, FOLDER, FileTree
from muster.engine.nodes import sync_records
from muster.engine.nodes.inspection import digest_in, shell_arrays
from muster.engine.nodes.node import Node
from muster.engine.nodes.sync_records import HALF_SENT, Record


class Difference:
    """What to send to a node and remove from it, by absolute path. Paths in `resent` go whatever its record says.

    `appended` counts the changes that were appended to the node's record, and is None if that is written anew.
    """

    def __init__(
        self,
        tree: FileTree,
        node: Node,
        old: Record,
        appended: int | None,
        resent: Collection[str],
        edited: Collection[str],
    ) -> None:
        absolute = node.facts.absolute
        entries = {absolute(path): entry for path, entry in tree.for_nodes.items()}
        new = {path: entry.hash for path, entry in entries.items()}
        self.old, self.new, self.roots = old, new, [absolute(root) for root in tree.roots]
        self.repaired = set(map(absolute, edited))
        self.changes = sync_records.changes_between(old, new)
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
