"""This node's own lines in the user's ~/.ssh files."""

from __future__ import annotations

import contextlib
import re
import stat
from pathlib import Path
from typing import ContextManager

from .context import HOME, SHARED
from .files import load, locked, publish
from .messages import Refused, remote

_TAG = "muster " + re.sub(r"[^A-Za-z0-9-]", "_", str(SHARED))
_OWN_LINES = re.compile(rf"^# begin {_TAG}\n.*?^# end {_TAG}$\n?", re.MULTILINE | re.DOTALL)
_KEYS, _CONFIG = HOME / ".ssh/authorized_keys", HOME / ".ssh/config"


def home_lock() -> ContextManager[None]:
    """Takes turns with the other nodes and clusters that share this home."""
    return locked(HOME / ".muster/lock")


@remote
def admit(authorized_keys: list[str]) -> None:
    """Lets these keys log in, and lets ssh find the peers."""
    wanted = {_KEYS: "\n".join(authorized_keys), _CONFIG: f'Include "{SHARED}/ssh_config"'}
    if missing := {path: lines for path, lines in wanted.items() if _marked(lines) not in load(path) + "\n"}:
        _KEYS.parent.mkdir(mode=0o700, exist_ok=True)
        with home_lock():
            for path, lines in missing.items():
                _replace_own_lines(path, _marked(lines))


def remove_own_lines() -> None:
    """Undoes `admit`. The caller holds the home's lock."""
    for path in (_KEYS, _CONFIG):
        if _OWN_LINES.search(load(path)):
            _replace_own_lines(path, "")


def _marked(lines: str) -> str:
    return f"# begin {_TAG}\n{lines}\n# end {_TAG}\n"


def _replace_own_lines(path: Path, marked: str) -> None:
    """Keeps the rest of the file, its mode and any link to it."""
    target, mode = path.resolve(), 0o600
    with contextlib.suppress(FileNotFoundError):
        mode = stat.S_IMODE(target.stat().st_mode)
    try:
        publish(target, marked + _OWN_LINES.sub("", load(target)), mode=mode, flush=True)
    except OSError as problem:
        raise Refused(f"Cannot change {path}: {problem.strerror}.") from None
