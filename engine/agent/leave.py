"""Takes muster off a static host."""

from __future__ import annotations

from pathlib import Path

from . import bridge
from .context import NODE, boot_id
from .files import load, load_list, publish
from .messages import Refused, remote


@remote
def by_hand() -> None:
    """A command: for a person, since it needs nothing from a client."""
    bridge.become("leave")
