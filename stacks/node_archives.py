"""Programs that muster sends to nodes which lack them, packed once into the user's cache."""

import io
import os
import shutil
import struct
import sys
import tarfile
from collections.abc import Callable, Iterable
from pathlib import Path

from muster.stacks import toolchain

SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64", "ppc64le": "linux-ppc64le"}
"""conda's name for each processor, by `uname -m`."""
_OLDEST_SYSTEM = {"__unix": "0", "__linux": "3.10", "__glibc": "2.17"}
_MODIFIED = 1_600_000_000  # fixed, so that equal packages give an equal archive, and no node's clock is behind it


def platform_of(machine: str) -> toolchain.Platform:
    return toolchain.Platform(SUBDIRS[machine], _OLDEST_SYSTEM)


def build_once(
    archive: Path, program: str, machine: str, alternative: str, install: Callable[[Path], Iterable[Path]]
) -> Path:
    """Makes the archive unless it exists. `install` fills the folder that it is given, and returns what to pack."""
    if archive.exists():
        return archive
    with toolchain.fetch_lock(archive.parent.name, f"{program} for the nodes into {archive.parent}"):
        if archive.exists():
            return archive
        print(f"Fetching {program} for {machine} nodes into {archive.parent}, once.", file=sys.stderr)
        scratch = archive.with_name("scratch")
        shutil.rmtree(scratch, ignore_errors=True)  # of a muster that was killed
        try:
            with toolchain.explained(f"Cannot fetch {program} for the nodes", alternative):
                draft = scratch / archive.name
                _pack(scratch / "prefix", install(scratch / "prefix"), draft)
                draft.replace(archive)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    return archive


def _pack(prefix: Path, paths: Iterable[Path], archive: Path) -> None:
    with archive.open("wb") as file:
        is_compressed = archive.suffix == ".gz"
        with tarfile.open(fileobj=file, mode="w:gz" if is_compressed else "w", format=tarfile.USTAR_FORMAT) as tar:
            for path in paths:
                entry, content = tarfile.TarInfo(path.relative_to(prefix).as_posix()), b""
                if path.is_symlink():
                    entry.type, entry.linkname = tarfile.SYMTYPE, str(path.readlink())
                else:
                    content = _stripped(path.read_bytes())
                is_program = path.parent.name in ("bin", "libexec")
                entry.size, entry.mtime, entry.mode = len(content), _MODIFIED, 0o755 if is_program else 0o644
                tar.addfile(entry, io.BytesIO(content))
        file.flush()
        os.fsync(file.fileno())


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
