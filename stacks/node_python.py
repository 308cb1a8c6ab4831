"""A Python for nodes that have none, packed once into the user's cache."""

import hashlib
import io
import os
import shutil
import struct
import sys
import tarfile
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from muster.schemas.diagnostics import failure, listed
from muster.stacks import toolchain

_VERSION = "3.12"
PACKAGES = [f"python {_VERSION}.* *_cpython"]
_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64", "ppc64le": "linux-ppc64le"}
_OLDEST_SYSTEM = {"__unix": "0", "__linux": "3.10", "__glibc": "2.17"}
# What the kept modules load, and the packages that hold it.
_LIBRARIES = ("libbz2", "libcrypto", "libffi", "libgcc_s", "liblzma", "libssl", "libz")
_LIBRARY_PACKAGES = ("bzip2", "libffi", "libgcc", "liblzma", "libzlib", "openssl")
# Names in the standard library: what is of no use on a node, and what needs a library that is not sent.
_LEFT_OUT = (
    *("__pycache__", "config-*", "site-packages", "ensurepip", "venv", "lib2to3", "pydoc*", "idlelib", "turtle*"),
    *("test", "unittest", "doctest.py", "_test*", "*_test.*", "xx*", "_xx*", "_codecs_*", "audioop.*", "ossaudiodev.*"),
    *("tkinter", "_tkinter.*", "curses", "_curses*", "readline.*", "sqlite3", "_sqlite3.*", "crypt.py", "_crypt.*"),
    *("xml", "xmlrpc", "pyexpat.*", "_elementtree.*", "nis.*", "_uuid.*"),
)
_MODIFIED = 1_600_000_000  # fixed, so that equal packages give an equal archive, and no node's clock is behind it


def platform_of(machine: str) -> toolchain.Platform:
    if machine not in _SUBDIRS:
        detail = f'The node has no Python 3.8 or later, and its processor is "{machine}".'
        fix = f"Install python3 on the node. muster brings its own only for {listed(_SUBDIRS)}."
        raise failure("No Python for the node", detail, fix)
    return toolchain.Platform(_SUBDIRS[machine], _OLDEST_SYSTEM)


def archive_for(machine: str) -> Path:
    """Returns an uncompressed tar for a Linux node with this `uname -m`. Its bin/python3 runs from any folder.

    The file's name changes with what muster puts in it.
    """
    platform = platform_of(machine)
    recipe = hashlib.sha256(repr((PACKAGES, _LIBRARIES, _LEFT_OUT)).encode()).hexdigest()[:8]
    archive = toolchain.cache_folder() / "node-python" / f"python-{_VERSION}-{machine}-{recipe}.tar"
    if archive.exists():
        return archive
    with toolchain.fetch_lock("node-python", f"Python for the nodes into {archive.parent}"):
        if not archive.exists():
            print(f"Fetching Python for {machine} nodes into {archive.parent}, once.", file=sys.stderr)
            with toolchain.explained("Cannot fetch Python for the nodes", "install python3 on the nodes"):
                _build(platform, archive)
    return archive


def _build(platform: toolchain.Platform, archive: Path) -> None:
    scratch = archive.with_name("scratch")
    shutil.rmtree(scratch, ignore_errors=True)  # of a muster that was killed
    try:
        toolchain.install(PACKAGES, scratch / "prefix", platform, only=["python", *_LIBRARY_PACKAGES])
        _pack(scratch / "prefix", scratch / "draft")
        (scratch / "draft").replace(archive)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _pack(prefix: Path, archive: Path) -> None:
    programs = [prefix / "bin/python3", prefix / f"bin/python{_VERSION}"]
    libraries = [path for name in _LIBRARIES for path in sorted(prefix.glob(f"lib/{name}.so.*"))]
    with archive.open("wb") as file:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            for path in (*programs, *libraries, *_kept_files(prefix / f"lib/python{_VERSION}")):
                entry, content = tarfile.TarInfo(path.relative_to(prefix).as_posix()), b""
                if path.is_symlink():
                    entry.type, entry.linkname = tarfile.SYMTYPE, str(path.readlink())
                else:
                    content = _stripped(path.read_bytes())
                entry.size, entry.mtime, entry.mode = len(content), _MODIFIED, 0o755 if path in programs else 0o644
                tar.addfile(entry, io.BytesIO(content))
        file.flush()
        os.fsync(file.fileno())


def _kept_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not any(fnmatchcase(path.name, pattern) for pattern in _LEFT_OUT):
            yield from _kept_files(path) if path.is_dir() else [path]


def _stripped(content: bytes) -> bytes:
    """Cuts a 64-bit little-endian ELF file after its last segment. Any other file stays as it is.

    What follows is symbols and debugging data, over half of all the bytes. A client may lack `strip` for the platform.
    """
    if not content.startswith(b"\x7fELF\x02\x01"):
        return content
    table, entry_size, count = struct.unpack_from("<32xQ14xHH", content)  # e_phoff, e_phentsize, e_phnum
    end = table + count * entry_size
    for entry in range(table, end, entry_size):
        offset, size = struct.unpack_from("<8xQ16xQ", content, entry)  # p_offset, p_filesz
        end = max(end, offset + size)
    kept = bytearray(content[:end])
    kept[40:48], kept[60:64] = bytes(8), bytes(4)  # e_shoff, and e_shnum with e_shstrndx: it has no sections
    return bytes(kept)
