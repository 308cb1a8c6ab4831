"""Finding and ending all that a step started, and nothing else."""

from __future__ import annotations

from pathlib import Path

from . import bridge


def kill(folder: Path, grace: int = 10) -> None:
    """Sends TERM to the step's processes, then KILL, in the container too. Returns when all have gone."""
    bridge.call("kill_processes", str(folder), str(grace))
