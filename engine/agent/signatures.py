"""Hashes of the files on a node, as a manifest has them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat

from .messages import remote

DIGEST_LENGTH = 32
_CHUNK = 1 << 18


@remote
def sign(paths: list[str]) -> dict[str, str]:
    """Returns `file:HASH`, `program:HASH` or `link:HASH`, with 32 digits, for each path that is one of those."""
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if digest := digest_at(path, status):
                found[path] = f"{_kind_of(status)}:{digest}"
    return found


def digest_at(path: str, status: os.stat_result) -> str | None:
    """Hashes a file's content or a link's target. Returns None for anything else, and for what cannot be read."""
    try:
        if stat.S_ISLNK(status.st_mode):
            return digest_of(os.readlink(os.fsencode(path)))
        if not stat.S_ISREG(status.st_mode):
            return None
        digest = hashlib.sha256()
        descriptor = open_to_read(path)
        try:
            while chunk := os.read(descriptor, _CHUNK):
                digest.update(chunk)
        finally:
            os.close(descriptor)
    except OSError:
        return None
    return digest.hexdigest()[:DIGEST_LENGTH]


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def open_to_read(path: str) -> int:
    """Opens a file without following a link or waiting on a pipe, should a job have just put one in its place."""
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _kind_of(status: os.stat_result) -> str:
    if stat.S_ISLNK(status.st_mode):
        return "link"
    return "program" if status.st_mode & stat.S_IXUSR else "file"
