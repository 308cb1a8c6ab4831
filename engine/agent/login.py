"""What a login and a script find on the node."""

from __future__ import annotations

from pathlib import Path

from . import bridge
from .context import NODE, boot_id
from .files import load, load_list, publish
from .messages import Refused, remote


def snapshot() -> str:
    """Returns a script that makes any bash look like a person's login on the host."""
    return bridge.call("login_snapshot")


@remote
def shell(command: str = "") -> None:
    """Serves `muster ssh`, with the caller's terminal and input."""
    bridge.become("login_shell", command)
