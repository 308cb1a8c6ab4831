"""A relay's copy of the pieces that pass through it, so that they cross the wide network once."""

from __future__ import annotations

import os
import threading
import time
from typing import IO, Callable

from . import context

_SMALL = 1 << 16
_IN_MEMORY = 4 << 20
_SPARE_DISK = 64 << 20


class Spool:
    """Keeps pieces in a file that has no name. It is only a cache, and gives way to the files that it helps to send."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._pieces: dict[str, Callable[[], bytes]] = {}
        self._on_disk = self._in_memory = 0
        self.last_used = 0.0

    def find(self, key: str) -> Callable[[], bytes] | None:
        """Returns what reads the piece, even after the spool has been cleared."""
        self.last_used = time.monotonic()
        return self._pieces.get(key)

    def keep(self, key: str, data: bytes) -> None:
        with self._lock:
            self.last_used = time.monotonic()
            if key in self._pieces:
                return
            if len(data) <= _SMALL and self._in_memory < _IN_MEMORY:
                self._pieces[key] = lambda: data
                self._in_memory += len(data)
                return
            try:
                self._write(key, data)
            except OSError:
                self._clear()

    def clear(self) -> None:
        with self._lock:
            self._clear()

    def _clear(self) -> None:
        self._file, self._pieces = None, {}  # the file closes with its last reader
        self._on_disk = self._in_memory = 0

    def _write(self, key: str, data: bytes) -> None:
        disk = os.statvfs(context.NODE)
        if disk.f_bavail * disk.f_frsize < self._on_disk + _SPARE_DISK:
            self._clear()
            return
        if not self._file:
            import tempfile

            self._file = tempfile.TemporaryFile(dir=context.NODE, buffering=0)  # noqa: SIM115
        file, at, size = self._file, self._on_disk, len(data)
        if os.pwrite(file.fileno(), data, at) == size:
            self._pieces[key] = lambda: os.pread(file.fileno(), size, at)
            self._on_disk += size


spool = Spool()
