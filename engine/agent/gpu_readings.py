"""Reads the use and the health of the node's NVIDIA GPUs from nvidia-smi."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
from dataclasses import dataclass

from . import context, programs
from .messages import message, remote

# A GPU that needs a reset may say so only in place of its temperature. The name is last, since it may hold a comma.
_FIELDS = (
    "index",
    "utilization.gpu",
    "memory.used",
    "memory.total",
    "ecc.errors.uncorrected.volatile.total",
    "temperature.gpu",
    "name",
)
_FAULT = re.compile(r"\[(GPU requires reset|GPU is lost)\]", re.IGNORECASE)
_LOST = re.compile(r"device handle|GPU is lost|fallen off the bus", re.IGNORECASE)
_CANNOT_ASK = (0, 2, 3, 4, 12, 13, 126, 127)  # exit statuses that blame the query or the installation, and no GPU
_LONGEST_COMPLAINT = 200

_unkillable: list[subprocess.Popen[bytes]] = []


@message
@dataclass(frozen=True)
class Gpu:
    """A number is None where the driver gives none, as for the use of a GPU that MIG has split."""

    index: int
    name: str
    utilization: int | None  # per cent
    memory_used: int | None  # MiB
    memory_total: int | None
    uncorrectable_errors: int | None  # since the driver was loaded
    fault: str | None


@message
@dataclass(frozen=True)
class Readings:
    gpus: list[Gpu]
    complaint: str = ""  # what nvidia-smi said of the GPUs that it did not list
    is_conclusive: bool = True  # a GPU that is not listed cannot be used


@remote
def read(timeout: float) -> Readings | None:
    """Returns the readings, or None if the node has no nvidia-smi."""
    if not (program := programs.find("nvidia-smi")):
        return None
    _unkillable[:] = [process for process in _unkillable if process.poll() is None]
    if _unkillable:  # each further one would hang in the driver too
        return Readings([], "nvidia-smi hangs")
    words = [program, f"--query-gpu={','.join(_FIELDS)}", "--format=csv,noheader,nounits"]
    try:
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=context.environment(),
            start_new_session=True,
        )
    except OSError as problem:
        return Readings([], f"nvidia-smi cannot be run: {problem.strerror}", is_conclusive=False)
    try:
        with context.waiting():
            output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        _kill(process)
        return Readings([], f"nvidia-smi did not answer within {timeout:g} s")
    return parse(output.decode(errors="replace"), process.returncode)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Waits only briefly, since no signal ends a process that is stuck in the driver."""
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    if process.stdout:
        process.stdout.close()
    try:
        process.wait(1)
    except subprocess.TimeoutExpired:
        _unkillable.append(process)


def parse(output: str, exit_status: int) -> Readings:
    """Reads the rows among nvidia-smi's messages. It may list the other GPUs, and exit 0, when one is lost."""
    gpus, said = [], []
    for line in filter(str.strip, output.splitlines()):
        cells = [cell.strip() for cell in line.split(",", len(_FIELDS) - 1)]
        if len(cells) == len(_FIELDS) and cells[0].isdecimal():
            use, used, total, errors = (int(cell) if cell.isdecimal() else None for cell in cells[1:5])
            fault = _FAULT.search(line)
            gpus.append(Gpu(int(cells[0]), cells[-1], use, used, total, errors, fault.group(1) if fault else None))
        else:
            said.append(" ".join(line.split())[:_LONGEST_COMPLAINT])
    if lost := [line for line in said if _LOST.search(line)]:
        return Readings(gpus, lost[0])
    if gpus:
        return Readings(gpus)
    complaint = said[0] if said else f"nvidia-smi printed nothing, and exited {exit_status}"
    return Readings([], complaint, is_conclusive=exit_status not in _CANNOT_ASK)
