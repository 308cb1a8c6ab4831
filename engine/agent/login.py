"""What a login and a script find on the node."""

from __future__ import annotations

from . import bridge
from .messages import remote


def snapshot() -> str:
    """Returns a script that makes any bash look like a person's login on the host."""
    return bridge.call("login_snapshot")


@remote
def shell(command: str = "") -> None:
    """Serves `muster ssh`, with the caller's terminal and input."""
    bridge.become("login_shell", command)
