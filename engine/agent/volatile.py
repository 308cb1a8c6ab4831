"""A copy on the disk of the synced files that a boot erases."""

from __future__ import annotations

from . import bridge
from .context import NODE, boot_id
from .files import load, publish


def restore() -> None:
    """Puts them back, once for each boot."""
    if (NODE / "volatile.tar").exists() and load(NODE / "volatile.boot") != boot_id():
        bridge.call("tar", "-xpf", str(NODE / "volatile.tar"), "--skip-old-files", "-C", "/")
        publish(NODE / "volatile.boot", boot_id())
