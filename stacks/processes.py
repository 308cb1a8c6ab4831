"""Knowing a process on this machine by more than its pid, which the system reuses."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import psutil
from msgspec import Struct


class ProcessId(Struct, frozen=True):
    pid: int
    birth: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(pid, _birth(psutil.Process(pid)))

    def find(self) -> psutil.Process | None:
        """The very same process, if it still runs. psutil checks it again before each signal."""
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(self.pid)
            if _birth(process) == self.birth and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def _birth(process: psutil.Process) -> str:
    if sys.platform != "linux":
        return str(process.create_time())
    # Linux derives create_time from the wall clock, which can be set. Ticks since boot cannot.
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    ticks = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
    return f"{boot}/{int(ticks)}"


def marked(variable: str, value: str) -> Iterator[psutil.Process]:
    """Processes that inherited a mark which muster put in their environment."""
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.environ().get(variable) == value:
                yield process


def kill_trees(roots: Iterable[psutil.Process]) -> int:
    """As `kill_each`, with their descendants."""
    doomed: set[psutil.Process] = set()
    for root in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            if root not in doomed:
                doomed |= {root, *root.children(recursive=True)}
    return kill_each(doomed)


def kill_each(processes: Iterable[psutil.Process]) -> int:
    """Kills the processes, waits for them to go, and says how many there were."""
    doomed = list(processes)
    # All freeze first, as at a power cut, or a script would run its next line when its child died.
    for send in (psutil.Process.suspend, psutil.Process.kill):
        for process in doomed:
            with contextlib.suppress(psutil.NoSuchProcess):
                send(process)
    deadline = time.monotonic() + 10
    for process in doomed:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)
    return len(doomed)


def kill_marked(variable: str, value: str, kill: Callable[[Iterable[psutil.Process]], int] = kill_trees) -> None:
    for _ in range(10):  # again, for children that were born during the last pass
        if not kill(marked(variable, value)):
            return
