"""One thread that looks after every link once a second, and is gone while no call is open."""

from __future__ import annotations

import threading
import time
from typing import Callable

_watched: dict[Callable[[], bool], int] = {}  # each one's generation, which tells a `watch` that came during its tick
_lock = threading.Lock()
_is_running = False


def watch(tick: Callable[[], bool]) -> None:
    """Calls `tick` each second until it returns False. Counting ticks, unlike the clock, leaves out a suspension."""
    global _is_running
    with _lock:
        _watched[tick] = _watched.get(tick, 0) + 1
        if not _is_running:
            threading.Thread(target=_run, daemon=True).start()
            _is_running = True


def _run() -> None:
    global _is_running
    while True:
        time.sleep(1)
        with _lock:
            if not (due := list(_watched.items())):
                _is_running = False
                return
        for tick, generation in due:
            if not _goes_on(tick):
                with _lock:
                    if _watched[tick] == generation:
                        del _watched[tick]


def _goes_on(tick: Callable[[], bool]) -> bool:
    try:
        return tick()
    except Exception:  # one link's trouble must not end the pings and the timeouts of all
        return True
