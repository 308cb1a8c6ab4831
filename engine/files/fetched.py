"""A local folder that gets one rank's artifact, and its record of what was put there.

Only a file that is as this cluster's last fetch left it is ever replaced. Nothing is deleted.
"""

import contextlib
import fcntl
import hashlib
import itertools
import os
import stat
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Self

import msgspec

from muster.engine.files.file_tree import DIGEST_LENGTH, FETCHED_MARKER, digest_of
from muster.schemas.diagnostics import failure


class _Fetched(msgspec.Struct, frozen=True, array_like=True):
    cluster: str
    version: str  # the node's
    size: int
    modified: int
    digest: str


def fetched_to(folder: str) -> list[str]:
    """Returns the paths that a folder's record lists."""
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return list(msgspec.json.decode(Path(folder, FETCHED_MARKER).read_bytes(), type=dict[str, _Fetched]))
    return []


class Destination:
    def __init__(self, folder: Path, cluster: str) -> None:
        self.folder, self._cluster = folder, cluster
        self.beside: dict[str, str] = {}  # the paths that have a local version, and where the node's went

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._file = (self.folder / FETCHED_MARKER).open("a+b")
        with contextlib.suppress(OSError):  # the file system may have no locks
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.seek(0)
        self._record: dict[str, _Fetched] = {}
        with contextlib.suppress(msgspec.DecodeError):  # then every file that differs counts as a local one
            self._record = msgspec.json.decode(self._file.read(), type=dict[str, _Fetched])
        self.draft.unlink(missing_ok=True)
        return self

    def __exit__(self, *problem: object) -> None:
        with self._file:
            self.draft.unlink(missing_ok=True)
            self._file.truncate(0)
            self._file.write(msgspec.json.encode(self._record))

    @property
    def draft(self) -> Path:
        return self.folder / f"{FETCHED_MARKER}.part"

    def has(self, path: str, version: str) -> bool:
        """Whether that version was fetched, and is still here or has been edited since."""
        places = itertools.takewhile(lambda place: os.path.lexists(self.folder / place), self._places(path))
        return any((known := self._known(place)) and known.version == version for place in places)

    def size_at(self, path: str) -> int | None:
        with contextlib.suppress(OSError):
            if stat.S_ISREG((found := (self.folder / path).lstat()).st_mode):
                return found.st_size
        return None

    def adopt(self, path: str, version: str, digest: str | None) -> bool:
        """Takes the local file for that version, if it has that content."""
        if digest != _digest(self.folder / path):
            return False
        self._note(path, version, str(digest))
        return True

    def put_file(self, path: str, version: str, digest: str) -> None:
        """Moves the draft into place."""
        place = self._free_place(path)
        self.draft.replace(self.folder / place)
        self._note(place, version, digest)

    def put_link(self, path: str, target: str) -> None:
        if not self.has(path, f"link {target}"):
            self.draft.unlink(missing_ok=True)
            self.draft.symlink_to(target)
            self.put_file(path, f"link {target}", digest_of(os.fsencode(target)))

    def _places(self, path: str) -> Iterator[str]:
        parts = PurePosixPath(path).parts
        if not parts or parts[0] == "/" or ".." in parts:
            raise failure("A node listed a wrong path", f'"{path}" would lie outside {self.folder}.')
        yield path
        yield f"{path}.from-{self._cluster}"
        yield from (f"{path}.from-{self._cluster}.{number}" for number in itertools.count(2))

    def _free_place(self, path: str) -> str:
        places = self._places(path)
        for parent in reversed(PurePosixPath(next(places)).parents[:-1]):
            if self._is_as_fetched(str(parent)):  # a file or a link of the node's has become a folder
                (self.folder / parent).unlink()
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        for place in itertools.chain([path], places):
            if not os.path.lexists(self.folder / place) or self._is_as_fetched(place):
                break
        if place != path:
            self.beside[path] = place
        return place

    def _is_as_fetched(self, place: str) -> bool:
        if not ((known := self._known(place)) and os.path.lexists(self.folder / place)):
            return False
        found = (self.folder / place).lstat()
        is_untouched = (found.st_size, found.st_mtime_ns) == (known.size, known.modified)
        return is_untouched or (found.st_size == known.size and _digest(self.folder / place) == known.digest)

    def _known(self, place: str) -> _Fetched | None:
        known = self._record.get(_key(place))
        return known if known and known.cluster == self._cluster else None

    def _note(self, place: str, version: str, digest: str) -> None:
        found = (self.folder / place).lstat()
        self._record[_key(place)] = _Fetched(self._cluster, version, found.st_size, found.st_mtime_ns, digest)


def _key(place: str) -> str:
    """Spells a name that is not UTF-8 so that JSON can hold it."""
    return os.fsencode(place).decode(errors="backslashreplace")


def _digest(path: Path) -> str:
    if path.is_symlink():
        return digest_of(os.readlink(os.fsencode(path)))  # noqa: PTH115
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
