"""Finds out whether this node can mount, and with which fusermount."""

from __future__ import annotations

import os
import re
from pathlib import Path

from . import programs
from .files import load
from .messages import Refused

_DEVICE = "/dev/fuse"
_SYS_ADMIN = 1 << 21


def has_helper() -> bool:
    return bool(programs.find("fusermount3") or programs.find("fusermount"))


def require() -> None:
    """Refuses, with the way out, unless a mount can work without anything being installed."""
    if not os.access(_DEVICE, os.R_OK | os.W_OK):
        raise Refused(f"A mount needs FUSE, and this user cannot open {_DEVICE}. Allow that, or use `mode: COPY`.")
    if not (has_helper() or _may_mount()):
        raise Refused("A mount needs FUSE's fusermount3. Install the package fuse3, or use `mode: COPY`.")


def helper_folder(sent: Path) -> Path | None:
    """Returns a folder with the fusermount3 that rclone is to call, if that is not on PATH.

    The system's comes before the one that muster has `sent`, which is not setuid.
    """
    if programs.find("fusermount3") or not sent.is_dir():
        return None
    if not (older := programs.find("fusermount")):
        return sent / "libexec"
    link = sent / "system/fusermount3"
    if not link.is_symlink():
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(older)
    return link.parent


def _may_mount() -> bool:
    found = re.search(r"CapEff:\s*(\w+)", load(Path("/proc/self/status")))
    return bool(found and int(found[1], 16) & _SYS_ADMIN)
