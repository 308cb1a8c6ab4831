"""What a login and a script find on the node. The shell's half of this is login.sh."""

from __future__ import annotations

import functools
import os
import shlex
import sys
from pathlib import Path

from . import containers, programs, site_container
from .context import AGENT, NODE
from .installation import command_line
from .messages import Refused, remote


@functools.lru_cache(maxsize=None)
def shell_text(name: str) -> str:
    return (AGENT / name).read_text(encoding="utf-8")


def functions() -> str:
    """Returns shell text that defines login.sh's functions for this host."""
    return f"node={shlex.quote(str(NODE))}\n{shell_text('login.sh')}"


def words_to_run(folder: Path, script: Path, *, on_host: bool) -> list[str]:
    """Returns the words by which a bash with `functions` runs a file where scripts run, after `folder`/env."""
    if containers.has_container() and not on_host:
        return command_line(containers.run_script, str(folder), str(script))
    if not on_host and (entering := site_container.words_to_enter()):
        return [*entering, *bash_calling("outlasting", "in_login", str(folder), str(script))]
    return ["in_login", str(folder), str(script)]


def bash_calling(*words: str) -> list[str]:
    """Returns the command that calls a function of login.sh, or a program."""
    return ["bash", "--norc", "-c", 'node=$1; . "$2"; shift 2; "$@"', "bash", str(NODE), f"{AGENT}/login.sh", *words]


def snapshot() -> str:
    """Returns a script that makes any bash look like a person's login on the host."""
    return os.fsdecode(programs.run(*bash_calling("login_snapshot")).require("Cannot read the login's profile").stdout)


@remote
def shell(command: str = "") -> None:
    """A command: serves `muster ssh`, with the caller's terminal and input."""
    if containers.has_container():
        if (status := containers.enter_shell(command)) is not None:
            sys.exit(status)
        if command or not os.isatty(0):
            raise Refused("Cannot enter this node's container.")
        print("Cannot enter this node's container, so this shell is on the host.", file=sys.stderr, flush=True)
    programs.become([*site_container.words_to_enter(has_terminal=os.isatty(0)), *bash_calling("login_shell", command)])
