"""Making the folders that mounts and syncs go to."""

from __future__ import annotations

from . import bridge


def make_root(path: str) -> None:
    """Makes a folder and its missing parents, owned by this user, with sudo only where needed."""
    bridge.call("make_root", path)
