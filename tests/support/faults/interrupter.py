"""Strikes a running command at a seeded moment.

Moments are counted in changes to the world and not in seconds, so they fall where the work is on any machine.
"""

import contextlib
import os
import signal
import subprocess
import time
from dataclasses import dataclass

import psutil

from tests.support.lab import Result, eventually


def _engines(lab):
    found = []
    for process in lab.client_processes():
        with contextlib.suppress(psutil.Error):
            if process.name() == "pulumi":
                found.append(process)
    return found


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    return bool(processes)


def _kill_runner(lab, command):
    """Kills all at once, the watchdog too, and then any that they had just started."""
    struck = _kill(lab.client_processes())
    eventually(lambda: not _kill(lab.client_processes()))
    return struck


def _signal(send, number):
    def strike(lab, command):
        send(command.pid, number)
        return True

    return strike


KILLS = {
    "muster": _signal(os.kill, signal.SIGKILL),
    "engine": lambda lab, command: _kill(_engines(lab)),
    "runner": _kill_runner,
}
INTERRUPTS = {
    "SIGINT": _signal(os.kill, signal.SIGINT),
    "SIGTERM": _signal(os.kill, signal.SIGTERM),
    "Ctrl-C": _signal(os.killpg, signal.SIGINT),
}


def files_under(*folders):
    """What changes whenever a file there is made, written or removed."""
    seen = []
    for folder in folders:
        for parent, _, names in os.walk(folder):
            with contextlib.suppress(FileNotFoundError):
                seen += [(parent, name, os.lstat(f"{parent}/{name}").st_mtime_ns) for name in names]
    return seen


@dataclass
class Interruption:
    result: Result
    moments: int
    seconds_to_exit: float | None  # None if the command ended before it could be struck


def interrupt(lab, words, look, kind, moment, delay):
    """Runs the command, and strikes `delay` seconds after `look()` has changed for the `moment`th time."""
    with (lab.root / "out").open("w+") as out, (lab.root / "err").open("w+") as err:
        seen, moments, struck_at = look(), 0, None
        command = lab.start(*words, stdout=out, stderr=err, process_group=0)
        while command.poll() is None and not struck_at:
            time.sleep(0.02)
            before, seen = seen, look()
            moments += seen != before
            if moments >= moment:
                time.sleep(delay)
                if command.poll() is None and (KILLS | INTERRUPTS)[kind](lab, command):
                    struck_at = time.monotonic()
        try:
            command.wait(600)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"muster hangs after {kind}") from None
        seconds = struck_at and time.monotonic() - struck_at
    eventually(lambda: not lab.client_processes())
    result = Result(command.returncode, (lab.root / "out").read_text(), (lab.root / "err").read_text())
    assert "Traceback" not in result.err, result.err
    return Interruption(result, moments, seconds)
