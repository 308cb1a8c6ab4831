"""Makes the folders that mounts and syncs go to, and takes them back from root."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from . import programs
from .context import NODE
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


def reclaim(folders: list[str]) -> None:
    """Takes back the synced folders that a job in a container has made root's, so that their files can be replaced."""
    if not (NODE / "container").is_dir():  # which stays when the container has gone
        return
    while lost := list(filter(_is_foreign, folders)):  # one that was closed to this user may have hidden others
        from . import containers  # which imports this module

        if not containers.reclaim(lost):
            take_with_sudo(lost)
        if any(map(_is_foreign, lost)):
            return


def _is_foreign(folder: str) -> bool:
    try:
        status = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid != os.geteuid()


def take_with_sudo(paths: list[str]) -> bool:
    """Makes this user the owner of each. Returns whether that worked."""
    return programs.run("sudo", "-n", "chown", "-h", f"{os.getuid()}:{os.getgid()}", "--", *paths).ok
