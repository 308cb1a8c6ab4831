"""Writes a sync's folders, links and files, and reads from the client only the bytes that the node lacks."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import signal
import stat
from dataclasses import dataclass
from typing import Any, Iterable, Iterator, NamedTuple

from . import blocks, context, flushing, pieces, signatures, staging
from .as_root import Pause
from .blocks import BLOCK, LARGE, Recipe
from .late_writes import Watch
from .messages import message, remote
from .pieces import Range
from .spool import spool

_FULL = (errno.ENOSPC, errno.EDQUOT)
_SPARE_DISK = 16 << 20
_SMALL_GAP = 1 << 18  # bytes that are read and dropped, since that costs less than another request


class File(NamedTuple):
    """A file to write. In a message it is a list."""

    start: int  # in the source
    size: int
    path: str
    mode: int
    digest: str


@message
@dataclass(frozen=True)
class Delivery:
    source: Range
    folders: dict[str, int]  # with their modes, each after its parent
    links: dict[str, str]
    files: list[Any]  # each a File, in the source's order
    remoded: list[str]  # the folders that get their mode even if they are there
    resumed: list[str]  # the paths that an earlier call may have written or staged
    owner: list[int]  # the user and the group
    modified: int  # for every file, in nanoseconds
    watch: Watch


@remote
def unpack(delivery: Delivery, pause: Pause = contextlib.nullcontext) -> None:
    """Writes everything, and returns once it is on the disk."""
    unpacker, files = _Unpacker(delivery, pause), list(map(File._make, delivery.files))
    unpacker.make_folders()
    unpacker.make_links()
    spoiled = unpacker.write(files, may_reuse=True)
    unpacker.write(spoiled, may_reuse=False)
    unpacker.batch.put_in_place()
    written = (*delivery.folders, *delivery.links, *(file.path for file in files))
    flushing.flush_all({*delivery.remoded, *(path.rpartition("/")[0] or "/" for path in written)})


class _Unpacker:
    def __init__(self, delivery: Delivery, pause: Pause) -> None:
        self._delivery, self._pause, self._resumed = delivery, pause, set(delivery.resumed)
        self._uid, self._gid = delivery.owner
        self._gives_away = os.geteuid() != self._uid
        self._times = (delivery.modified, delivery.modified)
        self.batch = staging.Batch(delivery.watch)

    def make_folders(self) -> None:
        remoded = set(self._delivery.remoded)
        for path, mode in self._delivery.folders.items():
            try:
                os.mkdir(path, mode)
            except FileExistsError:
                if path not in remoded:
                    continue
            if os.stat(path).st_mode & 0o777 != mode:
                os.chmod(path, mode)
            self._give_away(path)

    def make_links(self) -> None:
        for path, target in self._delivery.links.items():
            _remove(staged := staging.name_for(path))
            os.symlink(target, staged)
            os.utime(staged, ns=self._times, follow_symlinks=False)
            self._give_away(staged)
            self.batch.add_link(path, staged)

    def write(self, files: list[File], may_reuse: bool) -> list[File]:
        """Stages the files. Returns those whose reused blocks did not add up to the planned hash."""
        if may_reuse:
            files = [file for file in files if not (file.path in self._resumed and self._resume(file))]
        recipes = {file.path: self._recipe_for(file, may_reuse) for file in files if file.size >= LARGE}
        spans = _merged(span for file in files for span in _spans_of(file, recipes.get(file.path)))
        reader = _Reader(spans, self._read(self._delivery.source.part(*span) for span in spans))
        spoiled = []
        for file in files:
            staged = staging.name_for(file.path)
            try:
                if file.size < LARGE:
                    self._write_small(file, staged, reader)
                elif not self._write_large(file, staged, recipes[file.path], reader):
                    spoiled.append(file)
            except OSError as problem:
                _remove(staged)  # it may be all that fills the disk
                with contextlib.suppress(OSError):
                    self.batch.put_in_place()
                raise OSError(problem.errno, problem.strerror, file.path) from None
        return spoiled

    def _resume(self, file: File) -> bool:
        """Returns whether an earlier call has written all of the file."""
        staged = staging.name_for(file.path)
        if _has_content(file.path, file) and os.lstat(file.path).st_mode & 0o777 == file.mode:
            _remove(staged)
            return True
        if not (staging.is_reusable(staged, self._uid) and _has_content(staged, file)):
            return False
        os.chmod(staged, file.mode)
        os.utime(staged, ns=self._times)
        self._give_away(staged)
        self.batch.add(file.path, staged, file.size)
        return True

    def _recipe_for(self, file: File, may_reuse: bool) -> Recipe:
        name = staging.name_for(file.path)
        is_staged = may_reuse and file.path in self._resumed and staging.is_reusable(name, self._uid)
        with _opened(name if is_staged else None) as staged, _opened(file.path if may_reuse else None) as old:
            if (basis := staged if old is None else old) is None:
                return Recipe(missing=list(range(0, file.size, BLOCK)))
            hashes = b"".join(self._read(blocks.hashes_of(self._delivery.source.part(file.start, file.size))))
            return blocks.match(file.size, hashes, staged, basis)

    def _write_small(self, file: File, staged: str, reader: _Reader) -> None:
        content = reader.read(file.start, file.size)
        descriptor = _create(staged)
        try:
            self._put(file, descriptor, content, 0)
            os.fchmod(descriptor, file.mode)
            os.utime(descriptor, ns=self._times)
        finally:
            os.close(descriptor)
        self._give_away(staged)
        self.batch.add(file.path, staged, file.size)

    def _write_large(self, file: File, staged: str, recipe: Recipe, reader: _Reader) -> bool:
        descriptor = self._open_large(file, staged, recipe)
        try:
            self._copy_blocks(file, descriptor, recipe)
            for at in recipe.missing:
                self._put(file, descriptor, reader.read(file.start + at, min(BLOCK, file.size - at)), at)
                flushing.start_writing(descriptor, at, BLOCK)
            os.ftruncate(descriptor, file.size)
            if (recipe.staged or recipe.copied) and not _has_content(staged, file):
                _remove(staged)
                return False
            os.fchmod(descriptor, file.mode)
            os.utime(descriptor, ns=self._times)
        finally:
            os.close(descriptor)
        self._give_away(staged)
        self.batch.add(file.path, staged, file.size)
        return True

    def _open_large(self, file: File, staged: str, recipe: Recipe) -> int:
        """Opens the staged file. With no room for two copies, that is the old file, which is away meanwhile."""
        if recipe.copied and not recipe.staged and os.path.lexists(file.path):
            _remove(staged)
            is_cramped = not self._finds_room_for(file) and not self._delivery.watch.is_written(file.path)
            if is_cramped and staging.is_reusable(file.path, self._uid) and _is_open(file.path) is False:
                os.rename(file.path, staged)
        if (recipe.staged or recipe.copied) and staging.is_reusable(staged, self._uid):
            os.chmod(staged, 0o600)
            return os.open(staged, os.O_RDWR | os.O_NOFOLLOW)
        return _create(staged)

    def _copy_blocks(self, file: File, descriptor: int, recipe: Recipe) -> None:
        with _opened(file.path if recipe.copied else None) as old:
            # Within one file, no block may be written over before it has been read.
            moves_up = any(origin < at for at, origin in recipe.copied.items())
            for at, origin in sorted(recipe.copied.items(), reverse=old is None and moves_up):
                context.require_caller()
                if old is not None or origin != at:
                    block = os.pread(descriptor if old is None else old, min(BLOCK, file.size - at), origin)
                    self._put(file, descriptor, block, at)

    def _put(self, file: File, descriptor: int, data: bytes, at: int) -> None:
        try:
            _write_at(descriptor, data, at)
        except OSError as problem:
            if problem.errno not in _FULL:
                raise
            self._free_room()
            with contextlib.suppress(FileNotFoundError):  # the old version goes early, if that helps
                old = os.lstat(file.path)
                is_enough = _room_at(file.path) + old.st_size >= file.size - at
                is_needed = _is_open(file.path) or self._delivery.watch.is_written(file.path)
                if is_enough and old.st_nlink == 1 and not is_needed:
                    os.unlink(file.path)
            _write_at(descriptor, data, at)

    def _finds_room_for(self, file: File) -> bool:
        if _room_at(file.path) < file.size + _SPARE_DISK:
            self._free_room()
        return _room_at(file.path) >= file.size + _SPARE_DISK

    def _free_room(self) -> None:
        spool.clear()
        self.batch.put_in_place()

    def _give_away(self, path: str) -> None:
        if self._gives_away:
            os.lchown(path, self._uid, self._gid)

    def _read(self, ranges: Iterable[Range]) -> Iterator[bytes]:
        arriving = pieces.read(ranges)
        while True:
            with self._pause():
                piece = next(arriving, None)
            if piece is None:
                return
            yield piece


class _Reader:
    """Cuts the pieces of some spans of the source into the parts that are asked for, in rising order."""

    def __init__(self, spans: list[tuple[int, int]], arriving: Iterator[bytes]) -> None:
        self._pieces = self._placed(spans, arriving)
        self._start, self._piece = 0, b""

    def read(self, start: int, size: int) -> bytes:
        parts, end = [], start + size
        while start < end:
            while start >= self._start + len(self._piece):
                self._start, self._piece = next(self._pieces)
            parts.append(self._piece[start - self._start : end - self._start])
            start += len(parts[-1])
        return b"".join(parts)

    @staticmethod
    def _placed(spans: list[tuple[int, int]], arriving: Iterator[bytes]) -> Iterator[tuple[int, bytes]]:
        for start, size in spans:
            at = start
            while at < start + size:
                yield at, (piece := next(arriving))
                at += len(piece)


def _spans_of(file: File, recipe: Recipe | None) -> list[tuple[int, int]]:
    if recipe is None:
        return [(file.start, file.size)] if file.size else []
    return [(file.start + at, min(BLOCK, file.size - at)) for at in recipe.missing]


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Joins spans, each a start and a size, that are close together."""
    merged: list[tuple[int, int]] = []
    for start, size in spans:
        if merged and start - sum(merged[-1]) <= _SMALL_GAP:
            merged[-1] = (merged[-1][0], start + size - merged[-1][0])
        else:
            merged.append((start, size))
    return merged


def _has_content(path: str, file: File) -> bool:
    try:
        status = os.lstat(path)
    except OSError:
        return False
    is_alike = stat.S_ISREG(status.st_mode) and status.st_size == file.size
    return is_alike and signatures.digest_at(path, status) == file.digest


@contextlib.contextmanager
def _opened(path: str | None) -> Iterator[int | None]:
    """Opens a plain file to read, if there is one that can be."""
    descriptor = None
    with contextlib.suppress(OSError):
        if path and stat.S_ISREG(os.lstat(path).st_mode):
            descriptor = signatures.open_to_read(path)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _create(staged: str) -> int:
    flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
    try:
        return os.open(staged, flags, 0o600)
    except FileExistsError:
        os.unlink(staged)
        return os.open(staged, flags, 0o600)


def _write_at(descriptor: int, data: bytes, at: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, at)
        data, at = data[written:], at + written


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _room_at(path: str) -> int:
    disk = os.statvfs(os.path.dirname(path))
    return disk.f_bavail * disk.f_frsize


def _is_open(path: str) -> bool | None:
    """Whether any process has the file open, in which case the kernel grants no lease. None if it does not tell."""
    with _opened(path) as descriptor:
        if descriptor is None:
            return None
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # the default, for a broken lease, would kill
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as problem:
            return True if isinstance(problem, BlockingIOError) else None
    return False
