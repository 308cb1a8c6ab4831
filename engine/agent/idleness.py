"""Whether the node has work, and for how long it has had none. `waits_for` is autostop's `wait_for`."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from . import artifacts, buckets, job_queue, order_progress, steps, submitted
from .context import NODE, SHARES_HOME, boot_id
from .files import load
from .messages import remote

_STEP_KINDS = ("initialize", "setup", "start", "run")


def is_working(waits_for: str) -> bool:
    held_until = load(NODE / "hold").strip()
    if held_until.isdigit() and time.time() < int(held_until):
        return True
    if order_progress.is_under_way():
        return True
    if waits_for == "none":
        return False
    last_steps = (load(NODE / f"last-{kind}").strip() for kind in _STEP_KINDS)
    if any(step and steps.status(step).kind == "running" for step in last_steps):
        return True
    if job_queue.has_work() or submitted.is_running() or artifacts.is_sending():
        return True
    return (waits_for != "jobs" and _has_terminal()) or bool(buckets.pending_uploads())


def _has_terminal() -> bool:
    """Whether a terminal is open. Where hosts share a home, other jobs share the host, and theirs do not count."""
    if not SHARES_HOME:
        return any(Path("/dev/pts").glob("[0-9]*"))
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            is_ours = process.stat().st_uid == os.getuid() and f"={boot_id()}\0" in load(process / "environ")
            if is_ours and load(process / "stat").rpartition(") ")[2].split()[4:5] not in ([], ["0"]):
                return True
    return False


@remote
def seconds(waits_for: str) -> int:
    """Returns the time since the node last had work."""
    return 0 if is_working(waits_for) else seconds_since_work(waits_for)


def seconds_since_work(waits_for: str) -> int:
    """Goes by the files that work has left, for a node that has none at present."""
    times = [_changed_at(NODE / "active") or _changed_at(NODE / "env")]
    if waits_for != "none":  # a step's folder changes when it is stopped
        times += map(_changed_at, [*NODE.glob("steps/*"), *NODE.glob("steps/*/exit")])
    return max(0, int(time.time() - max(times))) if any(times) else 0


def terminal_use() -> float:
    """Returns a value that changes when a terminal is used, which shows one that came and went between two looks."""
    try:
        status = os.stat("/dev/ptmx")
    except OSError:
        return 0
    return 0 if SHARES_HOME else max(status.st_atime, status.st_mtime)


def _changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0
