"""Sends a step's log to the caller, as it grows."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import signal
import struct
import threading
import time
from collections import deque
from pathlib import Path
from typing import Callable, Iterator

from . import context, duties, steps
from .context import NODE
from .files import load
from .messages import at_rest, remote

POSITION = 2
"""The descriptor that carries the offset of the next byte, whenever that is not the one which the caller expects."""
TIME = 3
"""The descriptor that carries the time, in seconds, at which the next bytes were written."""

_CHUNK = 1 << 18
_HEARTBEAT = 2.0
_SAMPLED_EVERY = 1.0
_GATHERING = 0.005  # seconds between two looks at a log that is written to all the time
_SET_OWNER, _OWNER_IS_THREAD = 15, 0  # F_SETOWN_EX, F_OWNER_TID


@remote
@at_rest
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
        clock = _Clock(step, offset)
        while True:
            status = steps.status(step)  # before the size, so that the log of one that has ended is whole
            found = os.fstat(log.fileno())
            size = found.st_size
            if size < offset:  # as after `echo >/dev/stderr`
                offset = 0
                context.send(b"0", POSITION)
            is_busy = offset < size and time.monotonic() - last_output < _GATHERING
            while offset < size:
                end = clock.tell(offset, size, found.st_mtime)
                if not (chunk := os.pread(log.fileno(), min(_CHUNK, end - offset), offset)):
                    break
                context.send(chunk)
                offset += len(chunk)
                last_output = last_sent = time.monotonic()
            # On a host that is about to go, what the script started may still be saving.
            if not wait or (status.kind != "running" and not steps.DEADLINE.exists()):
                return status
            if time.monotonic() - last_sent >= _HEARTBEAT:
                context.send(b"")
                last_sent = time.monotonic()
            if is_busy:
                time.sleep(_GATHERING)
            with context.waiting():
                await_write(time.monotonic() - last_output)


@remote
@at_rest
def start_of_last(step: str, lines: int) -> int:
    """Returns the offset at which the log's last lines begin."""
    with contextlib.suppress(FileNotFoundError), (steps.folder(step) / "log").open("rb", buffering=0) as log:
        size = os.fstat(log.fileno()).st_size
        if not lines:
            return size
        for end in range(size - 1, 0, -_CHUNK):  # the last byte begins no line
            start = max(0, end - _CHUNK)
            first, *counted = os.pread(log.fileno(), end - start, start).rsplit(b"\n", lines)
            if not (lines := lines - len(counted)):
                return start + len(first) + 1
    return 0


class _Clock:
    """Tells a caller when the bytes were written that it is about to get."""

    def __init__(self, step: str, offset: int) -> None:
        samples = re.findall(r"(\d+) (\d+)\n", load(steps.folder(step) / "times"))
        self._samples = deque((int(size), int(moment)) for size, moment in samples if int(size) > offset)
        self._told = 0

    def tell(self, offset: int, size: int, modified: float) -> int:
        """Sends the time of the byte at the offset, if that is news. Returns the offset up to which it holds."""
        while self._samples and self._samples[0][0] <= offset:
            self._samples.popleft()
        end, moment = self._samples[0] if self._samples else (size, int(modified))
        if moment != self._told:
            context.send(b"%d" % moment, TIME)
            self._told = moment
        return min(end, size)


def start_timing(step: str) -> None:
    """Notes how the step's log grows. The script writes straight to the file, so that it needs no agent."""
    duties.start(f"times {step}", lambda: _note_times(step))


def resume_timing() -> None:
    for step in (steps.last("setup"), steps.last("run"), *(mark.name for mark in NODE.glob("submitted/*"))):
        if step and steps.status(step).kind == "running":
            start_timing(step)


def _note_times(step: str) -> None:
    folder = steps.folder(step)
    noted = 0
    with contextlib.suppress(OSError):  # without them, lines get the time of the last write
        while True:
            context.sleep(_SAMPLED_EVERY)
            if steps.status(step).kind != "running":
                return
            if (found := (folder / "log").stat()).st_size != noted:
                with (folder / "times").open("a" if found.st_size > noted else "w") as times:
                    print(found.st_size, int(found.st_mtime), file=times)
                noted = found.st_size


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
