"""Notices a file that is written after a sync has checked it, so that the sync does not lose the write."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Dict, List

from . import copies, signatures
from .files import present
from .messages import message, remote

Versions = Dict[str, List[int]]


@remote
def versions_of(paths: list[str]) -> Versions:
    """Returns, for each path that exists, numbers that change with its content."""
    return {path: _version(status) for path, status in present(paths)}


@message
@dataclass(frozen=True)
class Watch:
    checked: Versions  # a path that is not here was absent
    disposable: list[str]  # the paths whose changes are worth nothing
    copies: str  # the folder, among the node's copies

    def is_written(self, path: str) -> bool:
        """Whether the path holds something other than what was checked."""
        try:
            return _version(os.lstat(path)) != self.checked.get(path) and path not in self.disposable
        except OSError:
            return False

    def keep(self, path: str, staged: str) -> None:
        """Keeps a copy of a file that has been written, before the staged one replaces it.

        An equal one needs none: a host that shares the folder has put it there, or an earlier call of this sync.
        """
        if self.is_written(path) and signatures.sign([path]).get(path) != signatures.sign([staged]).get(staged):
            copies.set_aside(self.copies, [path])


def _version(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns]
