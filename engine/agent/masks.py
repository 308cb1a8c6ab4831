"""The secrets that scripts on this node were given."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from . import programs, steps
from .context import NODE, SHARED
from .files import load, load_list, publish
from .messages import remote

_MASKS = SHARED / "masks"
_OLD_ENV = NODE / "old.env"
_SHORTEST_OLD_SECRET = 7


def read(inferred_secrets: list[str]) -> list[bytes]:
    """Returns all of them, for the client to mask."""
    old = _old_credentials(inferred_secrets)
    if old is not None:
        with contextlib.suppress(OSError):  # a full disk must not lock anyone out
            add(old)
            publish(_OLD_ENV, load(NODE / "env"))
    return [os.fsencode(secret) for secret in dict.fromkeys([*load_list(_MASKS), *(old or [])])]


@remote
def add(secrets: list[str]) -> None:
    if not secrets:
        return
    # After a write that a full disk cut short, the first would be joined to what is left of the last.
    separator = "\0" if load(_MASKS).rpartition("\0")[2] else ""
    with open(os.open(_MASKS, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "wb") as file:
        file.write(os.fsencode(separator + "".join(f"{secret}\0" for secret in secrets)))


def _old_credentials(names: list[str]) -> list[str] | None:
    """Returns those that release 0.1.0 left among the envs, or None if there are none or they are masked already."""
    if not names or _OLD_ENV.exists():
        return None
    text = "\n" + load(NODE / "env")
    if not any(f"\nexport {name}=" in text for name in names):
        return None
    return [value for value in _values(names, [NODE / "env"]).values() if len(value) >= _SHORTEST_OLD_SECRET]


@remote
def last_secrets(names: list[str]) -> dict[str, str]:
    """Returns the values that the last run or start was given."""
    given = [steps.folder(step) / "env" for step in (steps.last("start"), steps.last("run")) if step]
    return _values(names, [_OLD_ENV, *given])


def _values(names: list[str], files: list[Path]) -> dict[str, str]:
    """Returns what these files of shell text set the variables to, and nothing from the login."""
    script = 'unset "$@"; while IFS= read -r -d ""; do . "$REPLY" </dev/null >&2; done; '
    script += 'while (($#)); do printf "%s\\0" "${!1}"; shift; done'
    listed = b"".join(os.fsencode(path) + b"\0" for path in files if path.exists())
    printed = programs.run("bash", "--norc", "-c", script, "bash", *names, stdin=listed).stdout
    return {name: os.fsdecode(value) for name, value in zip(names, printed.split(b"\0")) if value}
