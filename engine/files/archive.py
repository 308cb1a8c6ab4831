"""A tar stream of local files, as they were planned."""

import contextlib
import os
import stat
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from muster.engine.files.file_tree import Entry, hash_of, stamp_of
from muster.schemas.diagnostics import MusterError, failure
from muster.stacks.transport.link import CHUNK

_LARGE = 4 << 20


def changed_since_plan(source: str) -> MusterError:
    fix = "Plan again. If it keeps changing, as a log does, ignore it or keep it elsewhere."
    return failure("The plan is stale", f"{os.path.relpath(source)} has changed since it was made.", fix)


def is_unchanged(entry: Entry) -> bool:
    try:
        status = os.lstat(entry.source)
        return stamp_of(status) == entry.stamp or hash_of(entry.source, status) == entry.hash
    except OSError:
        return False


@dataclass(frozen=True)
class _FileRange:
    """A range of a file's bytes, which can be read in chunks any number of times."""

    path: str
    start: int
    size: int

    def __iter__(self) -> Iterator[bytes]:
        with open(self.path, "rb", buffering=0) as stream:  # noqa: PTH123
            stream.seek(self.start)
            left = self.size
            while left and (chunk := stream.read(min(left, CHUNK))):
                left -= len(chunk)
                yield chunk


class Archive:
    """A tar stream that is packed once and read by many. A large file is not copied, but read in place each time.

    `entries` are by absolute path on the node. Packing and reading raise if a file is no longer what was planned.
    """

    def __init__(self, path: Path, entries: Mapping[str, Entry], owner: tuple[int, int]) -> None:
        self._path, self._owner = str(path), owner
        self._large: list[tuple[int, Entry, int]] = []  # each one's offset in the packed file, and its size
        with path.open("wb", buffering=CHUNK) as packed:
            for target, entry in entries.items():
                with contextlib.suppress(FileNotFoundError):  # git may have removed it; any other raises below
                    self._pack(packed, target.lstrip("/"), entry)
                require_unchanged(entry)
            packed.write(bytes(2 * tarfile.BLOCKSIZE))
            self._packed_size = packed.tell()
        self.size = self._packed_size + sum(size for _, _, size in self._large)

    def __iter__(self) -> Iterator[bytes]:
        start = 0
        for offset, entry, size in self._large:
            yield from _FileRange(self._path, start, offset - start)
            try:
                yield from _FileRange(entry.source, 0, size)
            except OSError:
                raise changed_since_plan(entry.source) from None
            require_unchanged(entry)
            start = offset
        yield from _FileRange(self._path, start, self._packed_size - start)

    def _pack(self, packed: IO[bytes], name: str, entry: Entry) -> None:
        header = tarfile.TarInfo(name)
        header.uid, header.gid = self._owner
        if entry.content is not None:
            header.mode = 0o755 if entry.hash.startswith("program") else 0o644
            header.size = len(entry.content)
            packed.write(header.tobuf(tarfile.GNU_FORMAT) + entry.content + bytes(-header.size % tarfile.BLOCKSIZE))
            return
        status = os.lstat(entry.source)
        header.mode = status.st_mode & 0o777
        if stat.S_ISDIR(status.st_mode):
            header.type, header.mode = tarfile.DIRTYPE, header.mode | 0o700  # or the next sync could not write in it
            packed.write(header.tobuf(tarfile.GNU_FORMAT))
        elif stat.S_ISLNK(status.st_mode):
            header.type, header.linkname = tarfile.SYMTYPE, os.readlink(entry.source)  # noqa: PTH115 (Path tidies it)
            packed.write(header.tobuf(tarfile.GNU_FORMAT))
        elif status.st_size >= _LARGE and entry.counts:  # git may remove the others at any time
            header.size = status.st_size
            packed.write(header.tobuf(tarfile.GNU_FORMAT))
            self._large.append((packed.tell(), entry, header.size))
            packed.write(bytes(-header.size % tarfile.BLOCKSIZE))
        else:
            _pack_file(packed, header, entry.source)


def _pack_file(packed: IO[bytes], header: tarfile.TarInfo, source: str) -> None:
    with open(source, "rb", buffering=0) as stream:  # noqa: PTH123
        header.size = left = os.fstat(stream.fileno()).st_size
        packed.write(header.tobuf(tarfile.GNU_FORMAT))
        while left:
            if not (chunk := stream.read(min(left, CHUNK))):
                raise changed_since_plan(source)
            left -= packed.write(chunk)
    packed.write(bytes(-header.size % tarfile.BLOCKSIZE))


def require_unchanged(entry: Entry) -> None:
    if entry.counts and not is_unchanged(entry):
        raise changed_since_plan(entry.source)
