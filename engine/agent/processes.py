"""Finding and ending all that a step started, and nothing else."""

from __future__ import annotations

from pathlib import Path

from . import bridge
from .context import NODE, boot_id
from .files import load, load_list, publish
from .messages import Refused, remote


def kill(folder: Path, grace: int = 10) -> None:
    """Sends TERM to the processes of the step in `folder`, then KILL, in the container too. Returns when all have gone."""
    bridge.call("kill_processes", str(folder), str(grace))
