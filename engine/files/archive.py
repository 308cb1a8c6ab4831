"""The tar stream of a sync."""

import contextlib
import os
import stat
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from muster.engine.files.file_tree import Entry, signature_of, stamp_of
from muster.schemas.diagnostics import MusterError, failure
from muster.stacks.transport.link import CHUNK

_LARGE = 4 << 20


def changed_since_plan(source: str) -> MusterError:
    return failure(
        "The plan is stale",
        f"{os.path.relpath(source)} has changed since it was made.",
        "Plan again. If it keeps changing, as a log does, ignore it or keep it elsewhere.",
    )


def is_unchanged(entry: Entry) -> bool:
    try:
        status = os.lstat(entry.source)
        return stamp_of(status) == entry.stamp or signature_of(entry.source, status) == entry.signature
    except OSError:
        return False


@dataclass(frozen=True)
class Piece:
    """Part of a file, in chunks, as often as it is wanted."""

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
    """Packed once, and read by many. A large file is not copied, but read from where it lies each time.

    `entries` are by absolute path on the node. Packing and reading raise if a file is no longer what was planned.
    """

    def __init__(self, path: Path, entries: Mapping[str, Entry], owner: tuple[int, int]) -> None:
        self._path, self._owner = str(path), owner
        self._large: list[tuple[int, Entry, int]] = []  # each one's place in what is packed, and its size
        with path.open("wb", buffering=CHUNK) as packed:
            for target, entry in entries.items():
                with contextlib.suppress(FileNotFoundError):  # git may have tidied it away; any other is refused next
                    self._pack(packed, target.lstrip("/"), entry)
                _insist_unchanged(entry)
            packed.write(bytes(2 * tarfile.BLOCKSIZE))
            self._packed_size = packed.tell()
        self.size = self._packed_size + sum(size for _, _, size in self._large)

    def __iter__(self) -> Iterator[bytes]:
        start = 0
        for place, entry, size in self._large:
            yield from Piece(self._path, start, place - start)
            try:
                yield from Piece(entry.source, 0, size)
            except OSError:
                raise changed_since_plan(entry.source) from None
            _insist_unchanged(entry)
            start = place
        yield from Piece(self._path, start, self._packed_size - start)

    def _pack(self, packed: IO[bytes], name: str, entry: Entry) -> None:
        header = tarfile.TarInfo(name)
        header.uid, header.gid = self._owner
        if entry.content is not None:
            header.mode, header.size = 0o755 if entry.signature.startswith("program") else 0o644, len(entry.content)
            packed.writelines(
                (header.tobuf(tarfile.GNU_FORMAT), entry.content, bytes(-header.size % tarfile.BLOCKSIZE))
            )
            return
        status = os.lstat(entry.source)
        header.mode = status.st_mode & 0o777
        if stat.S_ISDIR(status.st_mode):
            header.type, header.mode = tarfile.DIRTYPE, header.mode | 0o700  # or the next sync could not write in it
        elif stat.S_ISLNK(status.st_mode):
            header.type, header.linkname = tarfile.SYMTYPE, os.readlink(entry.source)  # noqa: PTH115 (Path tidies it)
        elif status.st_size >= _LARGE and entry.counts:  # git may remove the others at any time
            header.size = status.st_size
            packed.write(header.tobuf(tarfile.GNU_FORMAT))
            self._large.append((packed.tell(), entry, header.size))
            packed.write(bytes(-header.size % tarfile.BLOCKSIZE))
            return
        else:
            _pack_file(packed, header, entry.source)
            return
        packed.write(header.tobuf(tarfile.GNU_FORMAT))


def _pack_file(packed: IO[bytes], header: tarfile.TarInfo, source: str) -> None:
    with open(source, "rb", buffering=0) as stream:  # noqa: PTH123
        header.size = left = os.fstat(stream.fileno()).st_size
        packed.write(header.tobuf(tarfile.GNU_FORMAT))
        while left:
            if not (chunk := stream.read(min(left, CHUNK))):
                raise changed_since_plan(source)
            left -= packed.write(chunk)
    packed.write(bytes(-header.size % tarfile.BLOCKSIZE))


def _insist_unchanged(entry: Entry) -> None:
    if entry.counts and not is_unchanged(entry):
        raise changed_since_plan(entry.source)
