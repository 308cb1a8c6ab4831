"""Finding files, and reading, replacing and locking the small ones in which a node keeps its records."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path
from typing import Iterable, Iterator

from . import context


def load(path: Path) -> str:
    """Returns a file's text, or none if there is no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return ""


def load_list(path: Path) -> list[str]:
    """Returns the items of a file that has a NUL after each."""
    return load(path).split("\0")[:-1]


def present(paths: Iterable[str]) -> Iterator[tuple[str, os.stat_result]]:
    """Yields the paths that exist. One look serves a folder that is missing, as all are before a first sync."""
    is_folder: dict[str, bool] = {}
    for path in paths:
        if (folder := path.rpartition("/")[0] or "/") not in is_folder:
            is_folder[folder] = os.path.isdir(folder)
        try:
            if is_folder[folder]:
                yield path, os.lstat(path)
        except OSError:
            continue


def publish(path: Path, text: str | bytes, *, mode: int = 0o600, flush: bool = False) -> None:
    """Replaces a file, so that readers see all of the text or none. `flush` makes that hold across a power cut."""
    draft = Path(f"{path}.{os.urandom(4).hex()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            if mode != 0o600:
                os.fchmod(file.fileno(), mode)
            file.write(os.fsencode(text))
            if flush:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as problem:
        draft.unlink(missing_ok=True)
        raise OSError(problem.errno, problem.strerror, str(path)) from None


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Takes turns with other threads and processes, where the file system has locks."""
    with path.open("ab") as lock:
        with context.waiting(), contextlib.suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
