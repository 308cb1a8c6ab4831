"""Ends all that muster has running on a host that it leaves."""

from __future__ import annotations

import contextlib
import os
import signal
from pathlib import Path
from typing import Iterator

from . import context, processes, steps
from .context import NODE
from .messages import Refused

_AT_ONCE = 32
_KILL_TIMEOUT = 30


def end_steps() -> None:
    """Ends each step that ever ran here, and what each `muster exec` has left behind."""
    from concurrent.futures import ThreadPoolExecutor

    marks = (context.variables_in(block).get("MUSTER_STEP", "") for _, block in _of_each_process("environ"))
    folders = {NODE / "idle", *NODE.glob("steps/*"), *(Path(mark) for mark in marks if mark.startswith(f"{NODE}/"))}
    variables = context.environment()
    pool = ThreadPoolExecutor(_AT_ONCE, initializer=lambda: context.enter(context.Call(variables)))
    with context.waiting(), pool:
        list(pool.map(_end_step, folders))


def end_other_agents() -> None:
    """Kills this node's agents but the present one, their keepers, and every agent's links to peers."""
    for _ in context.polling(_KILL_TIMEOUT):
        commands = ((pid, os.fsdecode(block).split("\0")) for pid, block in _of_each_process("cmdline"))
        found = [pid for pid, words in commands if _serves_node(words) and pid not in (os.getpid(), os.getppid())]
        if not found:
            return
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    raise Refused(f"These processes of muster's outlive SIGKILL: {' '.join(map(str, found))}")


def _serves_node(words: list[str]) -> bool:
    agents = f"{NODE}/agent/"
    is_agent = words[0].startswith(agents) and "resident.serve" in words
    is_keeper = len(words) > 2 and words[1] == "--norc" and words[2].startswith(agents) and words[2].endswith("keep.sh")
    return is_agent or is_keeper or words[1:4] == ["-F", str(NODE / "ssh_config"), "-T"]


def _end_step(folder: Path) -> None:
    if folder.parent == NODE / "steps" and folder.is_dir():
        steps.stop(folder.name, "cancelled")
    else:
        processes.kill(folder)
    # A supervisor works in its step's folder and leads a group of its own, which may outlast the script.
    with contextlib.suppress(OSError, ValueError):
        supervisor, boot = os.readlink(folder / "claim").split()
        if boot == context.boot_id() and folder.samefile(f"/proc/{supervisor}/cwd"):
            os.killpg(int(supervisor), signal.SIGKILL)


def _of_each_process(name: str) -> Iterator[tuple[int, bytes]]:
    """Yields each process's id and its file of this name, where that can be read."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            yield int(pid), Path("/proc", pid, name).read_bytes()
