"""Finds what setup has added to the workdir, which a submitted job needs too.

A job that wrote into a folder of the workdir's could overwrite a checkpoint. So it gets folders of its own, with
copies of setup's small files and links to large ones. Only environments and crowded folders are linked whole.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import stat
from collections import deque
from pathlib import PurePosixPath
from typing import Iterator

from . import inspecting, steps
from .files import load
from .snapshots import FOLDER

COPIED, LINKED = "copied", "linked"

_LARGEST_COPY = 1 << 20
_MOST_ENTRIES = 5000  # that a job gets one by one
_LOOKED_AT = 1000  # files of a folder, to tell whether setup wrote there
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_NEVER_WRITTEN = ("node_modules", ".git")


class SetupFiles:
    """`found` has each path from the workdir, with FOLDER, LINKED, or COPIED and the file's version."""

    def __init__(self, workdir: str, manifest: dict[str, str]) -> None:
        self._workdir, self._manifest = workdir, manifest
        self._setups = inspecting.periods()[1]
        self._room = _MOST_ENTRIES
        self.found: dict[str, str] = {}
        if self._setups:
            self._search()

    def _search(self) -> None:
        """Goes level by level, so that the folders which a script is likely to write in are the job's own."""
        synced = (path for path, kind in self._manifest.items() if kind == FOLDER and "/.git/" not in f"/{path}/")
        folders = deque(["", *synced])
        while folders:
            folder = folders.popleft()
            with contextlib.suppress(OSError):
                folders += self._take_folder(folder)
        for path in self._named_by_mkdir():
            for folder in reversed([str(each) for each in (path, *path.parents)][:-1]):
                if self._manifest.get(folder, self.found.get(folder, FOLDER)) != FOLDER:
                    break
                self.found[folder] = FOLDER

    def _take_folder(self, folder: str) -> list[str]:
        """Notes a folder's files, and returns its subfolders that are to be looked into."""
        prefix, inner = f"{folder}/".lstrip("/"), []
        items = [item for item in os.scandir(f"{self._workdir}/{folder}") if prefix + item.name not in self._manifest]
        if folder in self.found:
            if len(items) > self._room and all(self._is_setups(item.path) for item in items if item.is_file()):
                self.found[folder] = LINKED
                return []
            self._room -= len(items)
        for item in items:
            path = prefix + item.name
            if item.name == "__pycache__" or path == ".git" or not any(map(self._is_setups, _some_files(item.path))):
                continue
            if not item.is_dir(follow_symlinks=False):
                self.found[path] = _kind_of_file(item.stat(follow_symlinks=False))
            elif item.name in _NEVER_WRITTEN or any(os.path.exists(f"{item.path}/{m}") for m in _ENVIRONMENT_MARKS):
                self.found[path] = LINKED
            else:
                self.found[path] = FOLDER
                inner.append(path)
        return inner

    def _is_setups(self, path: str) -> bool:
        with contextlib.suppress(OSError):
            changed = os.lstat(path).st_ctime
            return any(start <= changed <= end for start, end in self._setups)
        return False

    def _named_by_mkdir(self) -> Iterator[PurePosixPath]:
        """Yields the folders that setup may have left empty, and that a script counts on."""
        script = load(steps.folder(steps.last("setup")) / "script")
        words = (word.strip("\"'") for line in re.findall(r"\bmkdir\b([^;&|\n]*)", script) for word in line.split())
        for word in words:
            if os.path.isdir(f"{self._workdir}/{word}") and not re.match(r"/|.*\.\.", word):
                yield PurePosixPath(word)


def _kind_of_file(status: os.stat_result) -> str:
    is_small = stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST_COPY
    return f"{COPIED} {status.st_ino} {status.st_ctime_ns}" if is_small else LINKED


def _some_files(path: str) -> Iterator[str]:
    if os.path.islink(path) or not os.path.isdir(path):
        yield path
    elif not os.path.ismount(path):
        files = (f"{folder}/{name}" for folder, _, names in os.walk(path) for name in names)
        yield from itertools.islice(files, _LOOKED_AT)
