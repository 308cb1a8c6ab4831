"""The artifacts that go to buckets. The node's file `uploads` lists them."""

from __future__ import annotations

import os
from dataclasses import dataclass

from . import rclone
from .context import NODE
from .files import load, publish
from .messages import decode, encode, message, remote

_RECORD = NODE / "uploads"


@message
@dataclass(frozen=True)
class Upload:
    place: str
    path: str  # on the node, as the spec has it
    destination: str  # BUCKET/PREFIX


@remote
def arrange(uploads: list[Upload]) -> None:
    """Records them. A bucket that cannot be reached is refused now, and not when the job has ended."""
    if not uploads:
        _RECORD.unlink(missing_ok=True)
        return
    for upload in uploads:
        rclone.provide(upload.place, needs_fuse=False)
        rclone.await_access(upload.place, upload.destination)
    publish(_RECORD, encode(uploads), flush=True)


def recorded() -> list[Upload]:
    uploads: list[Upload] = decode(os.fsencode(load(_RECORD) or "[]"))
    return uploads


def send(upload: Upload, source: str, subfolder: str) -> None:
    """Copies what differs of a file or a folder. Nothing is deleted from the bucket."""
    destination = f"{upload.destination}/{subfolder}".rstrip("/")
    copied = rclone.run(upload.place, "copy", "--copy-links", source, f"bucket:{destination}")
    copied.require(f"Cannot upload {upload.path} to {destination}")
