"""A copy on the disk of the synced files that a boot erases."""

from __future__ import annotations

import os

from . import flushing, programs
from .context import NODE, boot_id
from .files import load, publish
from .messages import Refused

_COPY, _BOOT = NODE / "volatile.tar", NODE / "volatile.boot"


def keep(paths: list[str]) -> None:
    """Replaces the copy with one of these absolute paths."""
    draft = NODE / "volatile.draft"
    for stale in (_COPY, draft):
        stale.unlink(missing_ok=True)
    if not paths:
        return
    listing = os.fsencode("".join(f".{path}\0" for path in paths))
    # A job may have removed some, which is no reason to fail.
    programs.run("tar", "-cf", draft, "-C", "/", "--no-recursion", "--null", "-T", "-", stdin=listing, is_slow=True)
    if not (programs.run("tar", "-tf", draft, is_slow=True).ok and _is_complete(str(draft))):
        draft.unlink(missing_ok=True)
        raise Refused("The disk has no room for a copy of the files that a boot erases.")
    flushing.flush(str(draft))
    publish(_BOOT, boot_id())
    draft.replace(_COPY)


def restore() -> None:
    """Puts them back, once for each boot."""
    if _COPY.exists() and load(_BOOT) != boot_id():
        unpacked = programs.run("tar", "-xpf", _COPY, "--skip-old-files", "-C", "/", is_slow=True)
        unpacked.require("Cannot put back the files that the boot erased")
        publish(_BOOT, boot_id())


def _is_complete(archive: str) -> bool:
    """Whether it has its closing zeros. tar takes one that was cut between two files for whole."""
    with open(archive, "rb") as file:
        file.seek(max(0, os.path.getsize(archive) - 1024))
        return file.read() == bytes(1024)
