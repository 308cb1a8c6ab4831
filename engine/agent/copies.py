"""Keeps copies of the node's own files, before muster replaces or removes them."""

from __future__ import annotations

import os
import stat
from pathlib import Path

from . import programs
from .context import NODE
from .messages import Refused, remote


def set_aside(folder: str, paths: list[str]) -> None:
    """Keeps each file or link in NODE/overwritten/`folder`. Replace it by rename: the copy may be a second name."""
    for path in filter(_is_file_or_link, paths):
        copy = Path(f"{NODE}/overwritten/{folder}{path}")
        if os.path.lexists(copy):
            continue
        _make_folder(copy.parent)
        try:
            os.link(path, copy, follow_symlinks=False)
        except OSError:
            if not (programs.run("sudo", "-n", "ln", "-P", path, copy).ok or _copy(path, copy)):
                raise Refused(f"Cannot keep a copy of {path}, so it is not replaced.") from None


@remote
def move_aside(folder: str, paths: list[str]) -> None:
    """Keeps a copy of each as `set_aside` does, and removes it. Folders stay."""
    set_aside(folder, paths)
    for path in paths:
        try:
            os.unlink(path)
        except PermissionError:
            programs.run("sudo", "-n", "rm", "-f", "--", path)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            pass


def kept_in(folder: str) -> list[str]:
    """Returns the paths of which `folder` has a copy."""
    top = Path(NODE, "overwritten", folder)
    return [f"/{copy.relative_to(top)}" for copy in top.rglob("*") if _is_file_or_link(str(copy))]


def _make_folder(folder: Path) -> None:
    """Makes a folder and those above it. Under sudo too they are the user's, who must be able to remove them."""
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        if os.geteuid() == 0:
            os.chown(folder, (owner := NODE.stat()).st_uid, owner.st_gid)


def _is_file_or_link(path: str) -> bool:
    try:
        return stat.S_IFMT(os.lstat(path).st_mode) in (stat.S_IFREG, stat.S_IFLNK)
    except OSError:
        return False


def _copy(path: str, copy: Path) -> bool:
    """Copies under another name first, so that one which is cut short is never taken for whole."""
    draft = Path(f"{copy}.{os.urandom(4).hex()}")
    words = ("cp", "-pP", path, draft)
    if programs.run(*words, is_slow=True).ok or programs.run("sudo", "-n", *words, is_slow=True).ok:
        programs.as_user_or_root("sync", draft)  # the original is about to go
        draft.replace(copy)
        return True
    draft.unlink(missing_ok=True)
    return False
