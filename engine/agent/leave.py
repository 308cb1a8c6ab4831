"""Takes muster off a static host."""

from __future__ import annotations

from . import bridge
from .messages import remote


@remote
def by_hand() -> None:
    """A command: for a person, since it needs nothing from a client."""
    bridge.become("leave")
