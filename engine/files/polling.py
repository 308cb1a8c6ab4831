"""Notices changes to scanned files, at the cost of one `lstat` for each."""

import os
from collections.abc import Iterable
from pathlib import Path

from muster.engine.files.file_tree import FileTree, Stamp, is_in_git, stamp_of


class Stamps:
    """What some paths looked like. A file that comes or goes shows in its folder's stamp."""

    def __init__(self, paths: Iterable[Path]) -> None:
        """Call it before the scan, so that no change falls between the two."""
        self._stamps = {source: _stamp(source) for source in map(os.path.realpath, paths)}

    def add(self, tree: FileTree) -> None:
        found = {entry.source: entry.stamp for path, entry in tree.entries.items() if not is_in_git(path)}
        self._stamps = found | self._stamps

    def have_changed(self) -> bool:
        return any(_stamp(source) != stamp for source, stamp in self._stamps.items())


def _stamp(source: str) -> Stamp | None:
    try:
        return stamp_of(os.lstat(source))
    except OSError:
        return None
