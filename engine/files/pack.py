"""The bytes of the files that a sync sends, at addresses that all nodes share."""

import bisect
import functools
import hashlib
import io
import os
import stat
import tempfile
from collections.abc import Callable, Iterable
from typing import NamedTuple

from muster.engine.agent import blocks
from muster.engine.agent.blocks import BLOCK, HASH_SIZE, LARGE
from muster.engine.files.archive import changed_since_plan, require_unchanged
from muster.engine.files.file_tree import DIGEST_LENGTH, Entry, digest_of, stamp_of
from muster.schemas.diagnostics import failure

Read = Callable[[int, int], bytes]


class Packed(NamedTuple):
    start: int
    size: int
    mode: int
    digest: str


class Pack:
    """Small files are copied, one after another. A large one is read in place, unless git may remove it.

    It only grows, so an address keeps its content. Adding and reading raise if a file is no longer what was planned.
    """

    def __init__(self) -> None:
        self.size = 0
        self.served: set[int] = set()  # the starts of all that has been read
        self._copies = tempfile.TemporaryFile(prefix="muster-", buffering=BLOCK)  # noqa: SIM115
        self._packed: dict[int, Packed | None] = {}  # by the entry's identity
        self._starts: list[int] = []  # of the segments, each at a multiple of BLOCK
        self._readers: list[Read] = []

    def close(self) -> None:
        self._copies.close()

    def add(self, entries: Iterable[Entry]) -> None:
        """Adds files. They must stay alive for as long as the pack does."""
        start, copied_at = _aligned(self.size), self._copies.tell()
        at, large = start, []
        for entry in entries:
            if id(entry) in self._packed:
                continue
            self._packed[id(entry)] = None
            try:
                if found := _small_content(entry):
                    content, mode, digest = found
                    self._packed[id(entry)] = Packed(at, len(content), mode, digest)
                    at += self._copies.write(content)
                else:
                    large.append(entry)
            except FileNotFoundError:
                require_unchanged(entry)
        self._add_segment(at - start, self._copy_reader(copied_at, at - start))
        for entry in large:
            try:
                self._add_large(entry)
            except FileNotFoundError:
                require_unchanged(entry)
        self._copies.flush()

    def place_of(self, entry: Entry) -> Packed | None:
        """Returns None for a file that git had removed."""
        return self._packed[id(entry)]

    def read(self, start: int, size: int) -> bytes:
        """Reads bytes that lie within one block."""
        self.served.add(start)
        index = bisect.bisect_right(self._starts, start) - 1
        return self._readers[index](start - self._starts[index], size).ljust(size, b"\0")

    def _add_large(self, entry: Entry) -> None:
        status = os.lstat(entry.source)
        read: Read
        if entry.counts:
            require_unchanged(entry)
            size, digest, read = status.st_size, entry.hash.partition(":")[2], _InPlace(entry).read
        else:
            size, digest, read = self._copy_large(entry)
        mode = status.st_mode & 0o777 if entry.content is None else _mode_of_held(entry)
        self._packed[id(entry)] = Packed(self._add_segment(size, read), size, mode, digest)
        self._add_segment(blocks.count_in(size) * HASH_SIZE, _hash_reader(read))

    def _copy_large(self, entry: Entry) -> tuple[int, str, Read]:
        at, digest = self._copies.tell(), hashlib.sha256()
        with open(entry.source, "rb") if entry.content is None else io.BytesIO(entry.content) as stream:  # noqa: PTH123
            while chunk := stream.read(BLOCK):
                digest.update(chunk)
                self._copies.write(chunk)
        size = self._copies.tell() - at
        return size, digest.hexdigest()[:DIGEST_LENGTH], self._copy_reader(at, size)

    def _copy_reader(self, at: int, length: int) -> Read:
        def read(start: int, size: int) -> bytes:
            try:
                return os.pread(self._copies.fileno(), max(0, min(size, length - start)), at + start)
            except ValueError:  # a node still asks, though the apply has ended
                raise failure("Interrupted") from None

        return read

    def _add_segment(self, size: int, read: Read) -> int:
        start = _aligned(self.size)
        if size:
            self._readers.append(read)
            self._starts.append(start)
            self.size = start + size
        return start


class _InPlace:
    """Reads a file that must keep its planned content."""

    def __init__(self, entry: Entry) -> None:
        self._entry, self._stamp = entry, entry.stamp

    def read(self, start: int, size: int) -> bytes:
        try:
            while True:
                with open(self._entry.source, "rb", buffering=0) as stream:  # noqa: PTH123
                    data, stamp = os.pread(stream.fileno(), size, start), stamp_of(os.fstat(stream.fileno()))
                if stamp == self._stamp:
                    return data
                require_unchanged(self._entry)  # it may only have been touched
                self._stamp = stamp
        except OSError:
            raise changed_since_plan(self._entry.source) from None


def _hash_reader(read: Read) -> Read:
    """Returns what reads the hashes of a file's blocks. They are made only for a node that has another version."""

    @functools.cache
    def hash_of(number: int) -> bytes:
        return blocks.hash_of(read(number * BLOCK, BLOCK))

    return lambda start, size: b"".join(map(hash_of, range(start // HASH_SIZE, (start + size) // HASH_SIZE)))


def _small_content(entry: Entry) -> tuple[bytes, int, str] | None:
    """Returns a file's content, mode and digest, or None if it is large."""
    planned = entry.hash.partition(":")[2]
    if entry.content is not None:
        return (entry.content, _mode_of_held(entry), planned) if len(entry.content) < LARGE else None
    if (size := entry.stamp[1]) >= LARGE:
        return None
    descriptor = os.open(entry.source, os.O_RDONLY | os.O_NONBLOCK)
    try:
        content, status = os.read(descriptor, size + 1), os.fstat(descriptor)
        is_as_planned = stamp_of(status) == entry.stamp and len(content) == size
        while not is_as_planned and len(content) < LARGE and (more := os.read(descriptor, LARGE - len(content))):
            content += more
    except IsADirectoryError:
        raise changed_since_plan(entry.source) from None
    finally:
        os.close(descriptor)
    digest = planned if is_as_planned and entry.counts else digest_of(content)
    kind = "program" if status.st_mode & stat.S_IXUSR else "file"
    if entry.counts and f"{kind}:{digest}" != entry.hash:
        raise changed_since_plan(entry.source)
    return (content, status.st_mode & 0o777, digest) if len(content) < LARGE else None


def _mode_of_held(entry: Entry) -> int:
    return 0o755 if entry.hash.startswith("program") else 0o644


def _aligned(address: int) -> int:
    return blocks.count_in(address) * BLOCK
