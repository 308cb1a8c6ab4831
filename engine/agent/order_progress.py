"""How far the head has come with its order. `order.claim` links to "PID BOOT" of the process that carries it out."""

from __future__ import annotations

import contextlib
import os
import signal
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from . import context, steps
from .context import NODE, boot_id
from .files import load, publish
from .messages import at_rest, decode, encode, message, remote

_CLAIM = NODE / "order.claim"


@message
@dataclass(frozen=True)
class Event:
    stage: str
    rank: int
    status: Literal["started", "done", "failed"]


@message
@dataclass(frozen=True)
class Progress:
    """`status` is open, done, failed, cancelled (its setup was), or lost (it was cut off)."""

    status: str = "open"
    events: list[Event] = field(default_factory=list)
    problem: str = ""
    ended: float = 0.0


def claim() -> bool:
    """Makes this process the one that carries the order out. Returns False if that was abandoned first."""
    try:
        _CLAIM.symlink_to(f"{os.getpid()} {boot_id()}")
    except FileExistsError:
        return False
    return True


def save(progress: Progress) -> None:
    publish(NODE / "order", encode(progress))


def is_under_way() -> bool:
    return _claimant() is not None


def _claimant() -> int | None:
    with contextlib.suppress(OSError):
        if (pid := steps.pid_in(_CLAIM)) and "orders.carry_out" in load(Path("/proc", pid, "cmdline")):
            return int(pid)
    return None


@remote
@at_rest
def read() -> Progress:
    may_go_on = not context.IS_VISITOR and (not _CLAIM.is_symlink() or is_under_way())  # asked first
    text = load(context.node() / "order")
    found: Progress = decode(os.fsencode(text)) if text else Progress()
    return replace(found, status="lost") if found.status == "open" and not may_go_on else found


@remote
@at_rest
def await_news(known: int) -> Progress:
    """Waits for a while for the order to end, or to have more events than are known."""
    for _ in context.polling(context.LONGEST_WAIT, first=0.02, longest=0.2):
        context.require_caller()
        if (found := read()).status != "open" or len(found.events) > known:
            break
    return found


@remote
def abandon() -> None:
    """Lets the order go no further. A script that it has launched goes on."""
    with contextlib.suppress(FileExistsError):
        _CLAIM.symlink_to("0 never")
    for _ in context.polling():
        if not (pid := _claimant()):
            return
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
