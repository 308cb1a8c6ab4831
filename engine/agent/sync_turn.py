"""Lets one call at a time write a sync's files, and the newest take over from one whose link has stalled."""

from __future__ import annotations

import contextlib
import fcntl
import os
from typing import Iterator

from .context import SHARED

_HOLDER = SHARED / "synced.turn"  # a link, which a full disk still has room for


class Lost(Exception):
    """Another call has taken the turn."""


class Turn:
    """A lock that is held except while its call waits for the network."""

    def __init__(self) -> None:
        self._token = os.urandom(8).hex()

    def __enter__(self) -> Turn:
        self._lock = (SHARED / "synced.lock").open("ab")
        self._set(fcntl.LOCK_EX)
        return self

    def __exit__(self, *problem: object) -> None:
        self._lock.close()

    def take_over(self) -> None:
        """Makes every paused call raise Lost when it goes on."""
        _HOLDER.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            _HOLDER.symlink_to(self._token)
        self._held = _holder()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._set(fcntl.LOCK_UN)
        yield
        self._set(fcntl.LOCK_EX)
        if _holder() != self._held:
            raise Lost

    def _set(self, operation: int) -> None:
        with contextlib.suppress(OSError):  # the file system has no locks
            fcntl.flock(self._lock, operation)


def _holder() -> str | None:
    try:
        return os.readlink(_HOLDER)
    except OSError:
        return None
