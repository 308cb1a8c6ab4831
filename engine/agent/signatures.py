"""Hashes of the files on a node, as a manifest has them."""

from __future__ import annotations

from .messages import remote


@remote
def sign(paths: list[str]) -> dict[str, str]:
    """Returns `file:HASH`, `program:HASH` or `link:HASH`, with 32 digits, for each path that is one of those."""
    raise NotImplementedError
