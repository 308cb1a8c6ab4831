"""How a node's record differs from the local files."""

import posixpath
from collections.abc import Collection, Iterable
from functools import cached_property

from muster.engine.files.file_tree import FOLDER, FileTree
from muster.engine.nodes import sync_records
from muster.engine.nodes.inspection import DIGEST_LENGTH, digest_in, shell_arrays
from muster.engine.nodes.node import Node
from muster.engine.nodes.sync_records import HALF_SENT, Record


class Difference:
    """Paths are absolute. `noted` counts the changes in the node's record, and is None if that is written anew.

    The tree's paths that are in `resent` go whatever the record says.
    """

    def __init__(self, tree: FileTree, node: Node, old: Record, noted: int | None, resent: Collection[str]) -> None:
        absolute = node.facts.absolute
        entries = {absolute(path): entry for path, entry in tree.for_nodes.items()}
        new = {path: entry.signature for path, entry in entries.items()}
        self.old, self.new, self.roots = old, new, [absolute(root) for root in tree.roots]
        self.repaired = set(map(absolute, node.member.host.edited))
        self.changes = sync_records.changes_between(old, new)
        forced = self.repaired.union(map(absolute, resent))
        self.sent = {path: entry for path, entry in entries.items() if path in forced or path in self.changes}
        self.obsolete = sorted(p for p in self.changes if p in old and kind_of(old[p]) != kind_of(new.get(p)))
        self.folders = [path for path in with_parents(self.sent) if new.get(path) == FOLDER]
        fits = noted is not None and noted + len(self.changes) < len(new)
        self.noted = (noted or 0) + len(self.changes) + 1 if fits else 0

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


def is_hashed(signature: str) -> bool:
    """Folders are not, and neither are git's objects, whose names stand for their content."""
    return len(digest_in(signature)) == DIGEST_LENGTH


def kind_of(signature: str | None) -> str | None:
    return signature and signature.partition(":")[0].replace("program", "file")


def with_parents(paths: Iterable[str]) -> list[str]:
    found: set[str] = set()
    for path in paths:
        while path != "/" and path not in found:
            found.add(path)
            path = posixpath.dirname(path)
    return sorted(found)
