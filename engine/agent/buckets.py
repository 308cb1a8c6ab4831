"""Buckets that are mounted on the node."""

from __future__ import annotations

from . import bridge
from .context import NODE, boot_id
from .files import load, publish
from .messages import remote


def wake() -> None:
    """Mounts them again, once for each boot. A bucket that is gone must not lock anyone out."""
    if load(NODE / "buckets") and load(NODE / "buckets.boot") != boot_id():
        bridge.call("eval", "(restore_buckets) || true")
        publish(NODE / "buckets.boot", boot_id())


@remote
def restore() -> None:
    """Mounts those that are not mounted, or refuses."""
    if load(NODE / "buckets"):
        bridge.call("restore_buckets")


def pending_uploads() -> list[str]:
    return bridge.call("pending_uploads").splitlines() if load(NODE / "buckets") else []


@remote
def await_uploads(seconds: str) -> int:
    """A command: waits for the mounts' uploads, and says so on its output. Returns 0 if none is left."""
    bridge.become("await_uploads", seconds)
    return 0


@remote
def unfinished_uploads(seconds: int) -> list[str]:
    """Waits for the mounts' uploads, and returns those that are left."""
    return bridge.call("unfinished_uploads", str(seconds)).splitlines()
