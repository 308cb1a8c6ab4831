"""Idleness, and the timer behind autostop."""

from __future__ import annotations

from . import bridge
from .context import NODE
from .messages import remote


def resume() -> None:
    """Starts the timer, if the node has one. Called when an agent starts, and at each login."""
    if (NODE / "idle/config").exists():
        bridge.call("keep_timer")


@remote
def set_autostop(config: str) -> None:
    if config or (NODE / "idle/config").exists():
        bridge.call("set_autostop", config)


@remote
def hold(seconds: int) -> None:
    bridge.call("hold_autostop", str(seconds))
