"""Finds and kills local processes. A process is known by its pid and its start time, since pids are reused."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil
from msgspec import Struct

from muster.stacks import retry


class ProcessId(Struct, frozen=True):
    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(pid, _start_time(psutil.Process(pid)))

    def find(self) -> psutil.Process | None:
        """Returns the process if it still runs. psutil checks it again before each signal."""
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(self.pid)
            if _start_time(process) == self.birth and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def _start_time(process: psutil.Process) -> str:
    if sys.platform != "linux":
        return str(process.create_time())
    # Linux derives create_time from the wall clock, which can be set. Ticks since boot cannot.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    ticks = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    return f"{boot}/{int(ticks)}"


def marked(variable: str, value: str) -> Iterator[psutil.Process]:
    """Yields the processes that have this variable in their environment."""
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.environ().get(variable) == value:
                yield process


def kill_trees(roots: Iterable[psutil.Process]) -> int:
    """Kills the processes and their descendants, and returns how many there were."""
    targets: set[psutil.Process] = set()
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            if root not in targets:
                targets |= {root, *root.children(recursive=True)}
    return kill_each(targets)


def kill_each(processes: Iterable[psutil.Process]) -> int:
    """Kills the processes, waits for them to exit, and returns how many there were."""
    targets = list(processes)
    # All are suspended first, or a script would run its next line when its child died.
    for send in (psutil.Process.suspend, psutil.Process.kill):
        for process in targets:
            with contextlib.suppress(psutil.NoSuchProcess):
                send(process)
    polls = retry.poll(0.01, timeout=10)  # one timeout for all
    for process in targets:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if next(polls, None) is None:
                    break
    return len(targets)


def kill_marked(variable: str, value: str, kill: Callable[[Iterable[psutil.Process]], int] = kill_trees) -> None:
    for _ in range(10):  # again, for children that started during the last pass
        if not kill(marked(variable, value)):
            return
