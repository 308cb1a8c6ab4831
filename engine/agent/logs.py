"""Sends a step's log to the caller, as it grows."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import struct
import threading
import time
from pathlib import Path
from typing import Callable, Iterator

from . import context, steps
from .context import NODE
from .messages import remote

POSITION = 2
"""The descriptor that carries the offset of the next byte, whenever that is not the one which the caller expects."""

_CHUNK = 1 << 18
_HEARTBEAT = 2.0
_GATHERING = 0.005  # seconds between two looks at a log that is written to all the time
_SET_OWNER, _OWNER_IS_THREAD = 15, 0  # F_SETOWN_EX, F_OWNER_TID


@remote
def follow(step: str, offset: int, wait: bool) -> steps.Status:
    """Sends the log from a byte on, or from so far before its end if that is negative. `wait` goes on to the exit."""
    try:
        log = (steps.folder(step) / "log").open("rb", buffering=0)
    except FileNotFoundError:
        return steps.status(step)
    # A container writes to the log by another name.
    with log, _watching([steps.folder(step), NODE / "container/logs"] if wait else []) as await_write:
        if offset < 0:
            offset = max(0, os.fstat(log.fileno()).st_size + offset)
            context.send(b"%d" % offset, POSITION)
        last_output = last_sent = time.monotonic()
        while True:
            status = steps.status(step)  # before the size, so that the log of one that has ended is whole
            size = os.fstat(log.fileno()).st_size
            if size < offset:  # as after `echo >/dev/stderr`
                offset = 0
                context.send(b"0", POSITION)
            is_busy = offset < size and time.monotonic() - last_output < _GATHERING
            while offset < size and (chunk := os.pread(log.fileno(), min(_CHUNK, size - offset), offset)):
                context.send(chunk)
                offset += len(chunk)
                last_output = last_sent = time.monotonic()
            if not wait or status.kind != "running":
                return status
            if time.monotonic() - last_sent >= _HEARTBEAT:
                context.send(b"")
                last_sent = time.monotonic()
            if is_busy:
                time.sleep(_GATHERING)
            with context.waiting():
                await_write(time.monotonic() - last_output)


@contextlib.contextmanager
def _watching(folders: list[Path]) -> Iterator[Callable[[float], object]]:
    """Yields a function that waits for a write in these folders, for longer the longer it is told there was none.

    This is dnotify, which signals the thread. inotify would use up one of the user's 128 instances for each local node.
    """
    wake_up = {signal.SIGURG}  # ignored by default, so one that comes late does no harm
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, wake_up))
        longest = _HEARTBEAT
        for folder in filter(Path.is_dir, folders):
            try:
                watched = os.open(folder, os.O_RDONLY)
                cleanup.callback(os.close, watched)
                fcntl.fcntl(watched, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(watched, _SET_OWNER, struct.pack("ii", _OWNER_IS_THREAD, threading.get_native_id()))
                fcntl.fcntl(watched, fcntl.F_NOTIFY, fcntl.DN_MODIFY | fcntl.DN_CREATE | fcntl.DN_MULTISHOT)
            except OSError:  # the kernel has none
                longest = 0.25
        yield lambda silence: signal.sigtimedwait(wake_up, min(0.02 + silence / 2, longest))
