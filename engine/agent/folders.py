"""Making the folders that mounts and syncs go to."""

from __future__ import annotations

from pathlib import Path

from . import bridge
from .context import NODE, boot_id
from .files import load, load_list, publish
from .messages import Refused, remote


def make_root(path: str) -> None:
    """Makes a folder and its missing parents, owned by this user, with sudo only where needed."""
    bridge.call("make_root", path)
