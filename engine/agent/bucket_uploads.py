"""The artifacts that go to buckets. The node's file `uploads` lists them."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Iterator

from . import rclone
from .context import SHARED
from .files import load, publish
from .messages import decode, encode, message, remote

_RECORD = SHARED / "uploads"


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
    rclone.remember()
    publish(_RECORD, encode(uploads), flush=True)


def recorded() -> list[Upload]:
    uploads: list[Upload] = decode(os.fsencode(load(_RECORD) or "[]"))
    return uploads


def send(upload: Upload, source: str, subfolder: str) -> None:
    """Copies what differs of a file or a folder. Nothing is deleted from the bucket."""
    destination = f"{upload.destination}/{subfolder}".rstrip("/")
    options = ["--copy-links"]
    if skipped := "".join(f"/{_as_pattern(name)}\n" for name in _broken_links(source)):
        options += ["--exclude-from", "-"]  # or rclone fails, and the machine is kept for files that do not exist
    copied = rclone.run(upload.place, "copy", *options, source, f"bucket:{destination}", stdin=os.fsencode(skipped))
    copied.require(f"Cannot upload {upload.path} to {destination}")


def _broken_links(top: str) -> Iterator[str]:
    for folder, _, names in os.walk(top):
        paths = (os.path.join(folder, name) for name in names)
        yield from (os.path.relpath(path, top) for path in paths if not os.path.exists(path))


def _as_pattern(name: str) -> str:
    return re.sub(r"[][{}*?\\]", r"\\\g<0>", name)
