"""Making the folders that mounts and syncs go to."""

from __future__ import annotations

import os
from pathlib import Path

from . import programs
from .messages import Refused


def make_root(path: str) -> None:
    """Makes a folder and its missing parents, owned by this user, with sudo only where needed."""
    folder = Path(path)
    if os.path.isdir(folder):
        return
    make_root(str(folder.parent))
    try:
        folder.mkdir()
    except OSError as problem:
        if os.path.isdir(folder):
            return
        if os.path.lexists(folder):
            raise Refused(f"{folder} is in the way of a synced folder.") from None
        if not (programs.run("sudo", "-n", "mkdir", folder).ok and take_with_sudo([str(folder)])):
            why = f"{folder.parent}/ is not writable" if isinstance(problem, PermissionError) else problem.strerror
            raise Refused(f"Cannot make {folder}: {why}, and sudo does not help.") from None


def take_with_sudo(paths: list[str]) -> bool:
    """Makes this user the owner of each. Returns whether that worked."""
    return programs.run("sudo", "-n", "chown", "-h", f"{os.getuid()}:{os.getgid()}", "--", *paths).ok
