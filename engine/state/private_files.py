"""Writes files atomically, readable by the user alone."""

import os
from pathlib import Path


def write_private(
    path: Path, content: bytes, *, draft: Path | None = None, fsync: bool = False, mtime_ns: int | None = None
) -> None:
    """Writes a draft, by default beside `path`, and renames it. After a failure the old file is whole."""
    draft = draft or path.with_name(f".{os.urandom(16).hex()}.tmp")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as stream:
            stream.write(content)
            if fsync:
                stream.flush()
                os.fsync(stream.fileno())
        if mtime_ns is not None:
            os.utime(draft, ns=(mtime_ns, mtime_ns))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)  # on a full disk it holds the last free blocks
