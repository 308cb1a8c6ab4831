"""Remembers files' hashes in the user's cache, so that a plan reads only the files that have changed.

A file is taken as unchanged if its device, inode, size, mtime and ctime are. No program can set a ctime, so that holds
once the file is too old for another edit to get the same one, and where the ctime is this machine's own.
"""

import contextlib
import functools
import hashlib
import os
import time
from collections.abc import Iterable
from itertools import compress
from pathlib import Path

from msgspec import DecodeError, Struct, msgpack

from muster.engine.files.file_tree import Listing, Stamp, digest_of, read_file, stamp_of
from muster.engine.state.private_files import write_private
from muster.schemas.spec import Mount
from muster.schemas.validation import CACHE_NAME
from muster.stacks.toolchain import cache_folder

SETTLING_SECONDS = 2.0  # the coarsest of these file systems counts whole seconds
MOST_BYTES = 256 << 20
MOST_TREES = 100
INODE, CTIME, DEVICE = 0, 3, 4  # their positions in a stamp
_FORMAT = 1
_MOUNTS = Path("/proc/self/mountinfo")
_TRUSTED_FILE_SYSTEMS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "overlay"}
_CHECKSUM_BYTES = 32


class _Folder(Struct, array_like=True):
    packed: bytes  # its files' names and stamps, so that one comparison finds them all unchanged
    hashes: list[str | None]

    def unpacked(self) -> dict[tuple[str, Stamp], tuple[Stamp, str | None]]:
        names, stamps = msgpack.decode(self.packed, type=tuple[list[str], list[Stamp]])
        return dict(zip(zip(names, stamps, strict=True), zip(stamps, self.hashes, strict=True), strict=True))


class StatCache:
    """The cache for one walk of one mount. Whatever is wrong with it, the files are simply read."""

    def __init__(self, source: Path, mount: Mount) -> None:
        folder = os.path.realpath(cache_folder() / "signatures")
        self.folders = {folder, os.path.realpath(cache_folder() / CACHE_NAME)}  # a plan writes these: never sync them
        key = ascii((_FORMAT, str(source), mount.ignore_files, mount.excludes))
        self._path = Path(folder, digest_of(key.encode()))
        self._settled_before = time.time_ns() - int(SETTLING_SECONDS * 1e9)
        self._is_trusted = functools.cache(_keeps_own_ctime)
        self._known = self._load()
        self._kept: dict[str, _Folder] = {}

    def hash_files(self, listing: Listing) -> Iterable[tuple[str, Stamp, str | None]]:
        """Returns each file's name, stamp and hash, and reads only those that have changed."""
        names, at = list(listing.items), listing.descriptor
        if not (known := self._known.get(listing.path)):
            found = [read_file(name, at) for name in names]
        else:
            stamps = [stamp_of(file.stat(follow_symlinks=False)) for file in listing.items.values()]
            if known.packed == _packed(names, stamps):
                self._kept[listing.path] = known
                return zip(names, stamps, known.hashes, strict=True)
            old = known.unpacked()
            found = [old.get(pair) or read_file(pair[0], at) for pair in zip(names, stamps, strict=True)]
        stamps, hashes = [stamp for stamp, _ in found], [file_hash for _, file_hash in found]
        self._keep(listing.path, names, stamps, hashes)
        return zip(names, stamps, hashes, strict=True)

    def save(self) -> None:
        """Stores the folders that were asked about, and no others. Of two that save at once, one wins whole."""
        with contextlib.suppress(OSError, UnicodeError):
            if self._kept != self._known:
                self._write(msgpack.encode(self._kept))
            elif self._kept:
                os.utime(self._path)  # `_trim` deletes the least recently used

    def _keep(self, folder: str, names: list[str], stamps: list[Stamp], hashes: list[str | None]) -> None:
        before, trusted = self._settled_before, set(filter(self._is_trusted, {stamp[DEVICE] for stamp in stamps}))
        sure = [stamp[CTIME] < before and stamp[DEVICE] in trusted for stamp in stamps]
        if any(sure) and (packed := _packed([*compress(names, sure)], [*compress(stamps, sure)])):
            self._kept[folder] = _Folder(packed, [*compress(hashes, sure)])

    def _load(self) -> dict[str, _Folder]:
        with contextlib.suppress(OSError, DecodeError):
            stored = memoryview(self._path.read_bytes())
            checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if hashlib.sha256(content).digest() == checksum:
                return msgpack.decode(content, type=dict[str, _Folder])
        return {}

    def _write(self, content: bytes) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(self._path, hashlib.sha256(content).digest() + content)
        _trim(self._path.parent)


def _packed(names: list[str], stamps: list[Stamp]) -> bytes:
    try:
        return msgpack.encode((names, stamps))
    except (OverflowError, UnicodeError):  # an mtime centuries away, or a name that the locale cannot encode
        return b""


def _keeps_own_ctime(device: int) -> bool:
    """Whether this machine sets the ctimes. Network file systems use another clock; FAT and most FUSE have none."""
    try:
        mounts = [line.partition(b" - ") for line in _MOUNTS.read_bytes().splitlines()]
    except OSError:
        return False
    number = f"{os.major(device)}:{os.minor(device)}".encode()
    # The devices of btrfs's subvolumes and of overlays' layers are not listed.
    return all(what.split()[0].decode() in _TRUSTED_FILE_SYSTEMS for at, _, what in mounts if at.split()[2] == number)


def _trim(folder: Path) -> None:
    """Deletes the least recently used caches beyond the limits, and so also drafts that killed processes left."""
    stored = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            stored.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for count, (_, size, path) in enumerate(sorted(stored, reverse=True), 1):
        if count > MOST_TREES or total + size > MOST_BYTES:
            path.unlink(missing_ok=True)
        else:
            total += size
