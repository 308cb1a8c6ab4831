"""Hashes of the files on a node, as a manifest has them."""

from __future__ import annotations

from pathlib import Path

from . import bridge
from .context import NODE, boot_id
from .files import load, load_list, publish
from .messages import Refused, remote


@remote
def sign(paths: list[str]) -> dict[str, str]:
    """Returns `file:HASH`, `program:HASH` or `link:HASH`, with 32 digits, for each path that is one of those."""
    raise NotImplementedError
