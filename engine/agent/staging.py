"""A synced file is written under a hidden name in its own folder, flushed, and then renamed."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
from typing import Iterable

from . import flushing, programs, sync_record
from .context import SHARED
from .late_writes import Watch

# Clusters may share a folder, so each node has names of its own.
_PREFIX = f".muster-{hashlib.sha256(os.fsencode(SHARED.parent.name + SHARED.name)).hexdigest()[:8]}-"
_LONGEST_NAME = 50  # characters, of up to four bytes
_BATCH_BYTES = 256 << 20
_BATCH_FILES = 20_000


def name_for(path: str) -> str:
    folder, _, name = path.rpartition("/")
    if len(name) > _LONGEST_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return f"{folder}/{_PREFIX}{name}.part"


def is_staged(name: str) -> bool:
    return name.startswith(_PREFIX)


def is_reusable(staged: str, owner: int) -> bool:
    """Whether there is such a file, and no other user can have put it there."""
    try:
        status = os.lstat(staged)
    except OSError:
        return False
    return stat.S_ISREG(status.st_mode) and status.st_nlink == 1 and status.st_uid in (owner, os.geteuid())


def discard(paths: Iterable[str]) -> None:
    """Removes what an unfinished sync has staged for these paths."""
    for staged in map(name_for, paths):
        try:
            os.unlink(staged)
        except PermissionError:
            if os.path.lexists(staged):
                programs.run("sudo", "-n", "rm", "-f", "--", staged)
        except OSError:
            pass


def discard_all() -> None:
    discard(sync_record.pending())


class Batch:
    """Staged files that are whole. They are flushed together, which costs little more than flushing one."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._staged: dict[str, str] = {}  # by path
        self._files: list[str] = []
        self._bytes = 0

    def add_link(self, path: str, staged: str) -> None:
        self._staged[path] = staged

    def add(self, path: str, staged: str, size: int) -> None:
        self._staged[path] = staged
        self._files.append(staged)
        self._bytes += size
        if self._bytes >= _BATCH_BYTES or len(self._files) >= _BATCH_FILES:
            self.put_in_place()

    def put_in_place(self) -> None:
        flushing.flush_all(self._files)
        for path, staged in self._staged.items():
            try:
                self._watch.keep(path, staged)
                os.replace(staged, path)
            except OSError as problem:
                with contextlib.suppress(OSError):
                    os.unlink(staged)
                raise OSError(problem.errno, problem.strerror, path) from None
        self._staged, self._files, self._bytes = {}, [], 0
