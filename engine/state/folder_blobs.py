"""Blobs in a folder."""

import contextlib
import fcntl
import os
import shlex
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from muster.engine.state.blobs import STORE_MARKER, Conflict, R, T
from muster.engine.state.private_files import write_private
from muster.schemas.diagnostics import failure
from muster.stacks.retry import Retry, full_jitter

LOCK_TIMEOUT = 60.0
"""Seconds to wait for another process's write, which is endless if that process was suspended in it."""


class FolderBlobs:
    """A store in a folder. Reading creates nothing, so a plan works on a read-only one."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.bucket: str | None = None

    def marker(self) -> bytes:
        return self.read(STORE_MARKER) or b""

    def assume_marker(self) -> None:
        """Does nothing, since the first write makes the marker."""

    def initialise(self, marker: bytes) -> bool:
        with self._explained(), self._exclusive():
            if self.marker() or self.children("clusters"):
                return False
            (self._root / STORE_MARKER).write_bytes(marker)  # in place, since writers lock this very file
            return True

    def read(self, key: str) -> bytes | None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return (self._root / key).read_bytes()
        return None

    def read_ahead(self, keys: Iterable[str], folders: Iterable[str]) -> None:
        """Does nothing, since reading is quick."""

    def drop_read_ahead(self, prefix: str) -> None:
        """Does nothing, since nothing is read ahead."""

    def swap(self, key: str, expected: bytes | None, new: bytes | None) -> None:
        with self._explained(), self._exclusive():
            if self.read(key) != expected:
                raise Conflict(key)
            self._replace(key, new)

    def write(self, key: str, content: bytes | None) -> None:
        with self._explained(), self._exclusive():
            self._replace(key, content)

    def age(self, key: str) -> float:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            written = (self._root / key).stat().st_mtime
            return self._clock() - written
        return 0.0

    def children(self, prefix: str) -> list[str]:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            return sorted(path.name for path in (self._root / prefix).iterdir())
        return []

    def walk(self, prefix: str) -> list[str]:
        found = []
        for name in self.children(prefix):
            is_folder = (self._root / prefix / name).is_dir()
            found += [f"{name}/{rest}" for rest in self.walk(f"{prefix}/{name}")] if is_folder else [name]
        return sorted(found)

    def clear(self, prefix: str) -> None:
        with self._explained(), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._root / prefix)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [function(item) for item in items]

    def describe(self, key: str) -> str:
        return str(self._root / key)

    def pulumi_url(self, prefix: str) -> str:
        with self._explained():
            (self._root / prefix).mkdir(mode=0o700, parents=True, exist_ok=True)
        # Pulumi rewrites a file's metadata in place, and cannot read a checkpoint after a kill in that moment.
        return f"{(self._root / prefix).as_uri()}?metadata=skip"

    def _replace(self, key: str, content: bytes | None) -> None:
        path = self._root / key
        if content is None:
            path.unlink(missing_ok=True)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        write_private(path, content, draft=self._root / ".draft", fsync=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _clock(self) -> float:
        """Returns the file system's time, which on a network file system is the server's."""
        marker = self._root / STORE_MARKER
        with contextlib.suppress(OSError):  # a user who may not write here cannot take a lock either
            os.utime(marker)
            return marker.stat().st_mtime
        return time.time()

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        self._root.mkdir(parents=True, exist_ok=True)
        marker = self._root / STORE_MARKER
        if not marker.exists():
            if set(self.children("")) - {".gitignore", STORE_MARKER} and not marker.exists():
                detail = f"{self._root} holds other files, and state needs a folder to itself."
                raise failure("Not a state folder", detail, "Give --state a new or empty folder.")
            (self._root / ".gitignore").write_text("*\n")
        with marker.open("a") as guard:
            retrying = Retry(BlockingIOError, full_jitter(0.01, 0.01), timeout=LOCK_TIMEOUT)
            try:
                retrying(fcntl.flock, guard, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                detail = f"Another muster has been writing to {self._root} for {LOCK_TIMEOUT:g} s. It may be suspended."
                fix = f"Resume it or end it. On its machine, `fuser {shlex.quote(guard.name)}` gives its pid."
                raise failure("The state folder is busy", detail, fix) from None
            yield

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as problem:
            detail = f"{problem.filename or self._root}: {problem.strerror}."
            raise failure("Cannot use the state folder", detail, "Check the path, its rights and the disk.") from None
