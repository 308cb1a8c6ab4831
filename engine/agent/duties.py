"""What keeps the agent running: its logins, its calls, and what it watches with no client attached."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Callable, Iterator

from . import context

_lock = threading.Lock()
_running: set[str] = set()
_needs = 0
_last_needed = 0.0
is_leaving = threading.Event()
"""Set once muster has left this host. The agent then ends with its last call."""


def hold() -> None:
    global _needs
    with _lock:
        _needs += 1


def release() -> None:
    global _needs, _last_needed
    with _lock:
        _needs -= 1
        _last_needed = time.monotonic()


@contextlib.contextmanager
def needed() -> Iterator[None]:
    hold()
    try:
        yield
    finally:
        release()


def is_unneeded_for(seconds: float) -> bool:
    with _lock:
        return not _needs and (not _last_needed or time.monotonic() - _last_needed >= seconds)


def start(name: str, duty: Callable[[], None]) -> None:
    """Runs a duty in a thread, with the present login's variables, unless one of that name is running."""
    with _lock:
        if name in _running:
            return
        _running.add(name)
    hold()
    environment = context.environment()

    def run() -> None:
        context.enter(context.Call(environment))
        try:
            duty()
        finally:
            with _lock:
                _running.discard(name)
            release()

    threading.Thread(target=run, name=name, daemon=True).start()


def persist(name: str, duty: Callable[[], None]) -> None:
    """Starts a duty, and runs it to its end. A node that is out of descriptors, threads or disk may recover."""

    def run() -> None:
        while True:
            try:
                return duty()
            except (OSError, RuntimeError, MemoryError):
                context.sleep(1)

    start(name, run)
