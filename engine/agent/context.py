"""What a function knows of its node, and of the call that it serves."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from pathlib import Path
from typing import Iterator

from .messages import Definition

AGENT = Path(__file__).parent
NODE = AGENT.parent.parent
"""This host's private folder, which no other host or cluster shares, even in one home."""
HOME = NODE.parent.parent.parent
SHARES_HOME = "MUSTER_SHARED_HOME" in os.environ
"""Whether the home is the cluster's own, and all its hosts have it. It then outlives them."""
SHARED = NODE.parent / "shared" if SHARES_HOME else NODE
"""Where the records of what is in the home lie."""
IS_VISITOR = "MUSTER_VISITOR" in os.environ
"""Whether this agent is on no host of the cluster, and only has its home. It ends with its login."""

LONGEST_WAIT = 30
"""Seconds for which a question about something that has yet to happen stays open."""

_current = threading.local()
_changes = threading.Condition()
_change_count = 0


class Abandoned(Exception):
    """The caller has gone, or has cancelled the call."""


class Call:
    """What a thread works for. This base serves a duty or a command, which has no caller to write to."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.node = NODE
        self.is_abandoned = False
        self.is_work = False
        self.waits = 0  # how many of `waiting` it is inside

    def send(self, data: bytes, descriptor: int) -> None:
        os.write(descriptor, data)

    def want(self, key: str, keep: bool) -> None:
        """Asks for a piece, which `take` then returns."""
        raise Abandoned

    def take(self) -> bytes:
        """Waits for the oldest of the pieces that were asked for."""
        raise Abandoned


def current() -> Call:
    if not hasattr(_current, "call"):
        # Not os.environ, to which Python adds a locale.
        enter(Call(variables_in(Path("/proc/self/environ").read_bytes())))
    call: Call = _current.call
    return call


def enter(call: Call) -> None:
    """Makes this thread work for a call."""
    _current.call = call


def variables_in(block: bytes) -> dict[str, str]:
    """Reads a process's environment, as the kernel keeps it."""
    pairs = (item.partition("=") for item in os.fsdecode(block).split("\0"))
    return {name: value for name, equals, value in pairs if name and equals}


def node() -> Path:
    """Returns the folder of the host that the call is for. That is NODE, unless a visitor answers for a host."""
    return current().node if IS_VISITOR else NODE


def environment() -> dict[str, str]:
    """Returns a copy of the variables of the login through which the call came."""
    return dict(current().environment)


def send(data: bytes, descriptor: int = 1) -> None:
    """Passes output to the caller. Waits while it is behind, and raises Abandoned once it has gone."""
    current().send(data, descriptor)


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Declares a wait that may rightly be long. Outside one, a call that uses no CPU for minutes counts as hung."""
    call = current()
    call.waits += 1
    try:
        yield
    finally:
        call.waits -= 1


def sleep(seconds: float) -> None:
    with waiting():
        time.sleep(seconds)


def announce_change() -> None:
    """Wakes every `polling` loop, since something that one may wait for has happened."""
    global _change_count
    with _changes:
        _change_count += 1
        _changes.notify_all()


def polling(timeout: float = float("inf"), first: float = 0.01, longest: float = 0.5) -> Iterator[None]:
    """Yields at once, and then after each announced change or ever longer pause, the last time at the timeout."""
    deadline, pause = time.monotonic() + timeout, first
    while True:
        seen = _change_count
        yield
        if (left := deadline - time.monotonic()) <= 0:
            return
        with waiting(), _changes:
            if seen == _change_count:
                _changes.wait(min(pause, left))
        pause = min(pause * 1.5, longest)


def require_caller() -> None:
    if current().is_abandoned:
        raise Abandoned


def note_work() -> None:
    """Restarts the time for which the node has been idle."""
    with contextlib.suppress(OSError):
        (NODE / "active").touch()


def work(function: Definition) -> Definition:
    """Marks a function during whose call the node is not idle."""

    @functools.wraps(function)
    def working(*arguments: object, **keywords: object) -> object:
        call = current()
        was_work, call.is_work = call.is_work, True
        note_work()
        try:
            return function(*arguments, **keywords)
        finally:
            call.is_work = was_work

    return working  # type: ignore[return-value]


def first_login() -> os.stat_result:
    """Returns the status of something that was made at the first login, and has not changed since."""
    # A cloud's machine never has a second node to put in the cluster's folder.
    return (SHARED / "made" if SHARES_HOME else NODE.parent).stat()


@functools.lru_cache(maxsize=None)
def boot_id() -> str:
    """Names this boot. A local node, which shares its kernel, has a variable for that."""
    return os.environ.get("MUSTER_BOOT_ID") or Path("/proc/sys/kernel/random/boot_id").read_text().strip()
