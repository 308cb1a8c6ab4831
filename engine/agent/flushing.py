"""Gets files and folders onto the disk, so that a power cut cannot take them back."""

from __future__ import annotations

import contextlib
import errno
import os
from typing import Collection

from . import context

_FEW = 200
_CANNOT_FLUSH = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)


def flush_all(paths: Collection[str]) -> None:
    """Flushes a few one by one. For many it flushes their file systems, which also waits for what others wrote."""
    if len(paths) <= _FEW:
        for path in paths:
            flush(path)
        return
    folders = {path.rpartition("/")[0] or "/" for path in paths}
    for folder in {os.stat(folder).st_dev: folder for folder in folders}.values():
        _flush_file_system(folder)


def flush(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:  # its mode forbids reading
        with context.waiting():
            os.sync()
        return
    try:
        with context.waiting():
            os.fsync(descriptor)
    except OSError as problem:
        if problem.errno not in _CANNOT_FLUSH:
            raise OSError(problem.errno, problem.strerror, path) from None
    finally:
        os.close(descriptor)


def start_writing(descriptor: int, start: int, size: int) -> None:
    """Has the kernel begin to write these bytes out, so that little is left for the flush. They stay cached."""
    with contextlib.suppress(OSError):
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


def _flush_file_system(folder: str) -> None:
    try:
        import ctypes

        syncfs = ctypes.CDLL(None, use_errno=True).syncfs
        descriptor = os.open(folder, os.O_RDONLY)
    except (ImportError, AttributeError, OSError):
        with context.waiting():
            os.sync()
        return
    try:
        with context.waiting():
            if syncfs(descriptor) and (code := ctypes.get_errno()) not in _CANNOT_FLUSH:
                raise OSError(code, os.strerror(code), folder)
    finally:
        os.close(descriptor)
