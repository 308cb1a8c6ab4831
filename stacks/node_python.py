"""A Python for nodes that have none, packed once into the user's cache."""

import hashlib
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from muster.schemas.diagnostics import failure, listed
from muster.stacks import node_archives, toolchain

_VERSION = "3.12"
PACKAGES = [f"python {_VERSION}.* *_cpython"]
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


def archive_for(machine: str) -> Path:
    """Returns an uncompressed tar for a Linux node with this `uname -m`. Its bin/python3 runs from any folder.

    The file's name changes with what muster puts in it.
    """
    if machine not in node_archives.SUBDIRS:
        detail = f'The node has no Python 3.8 or later, and its processor is "{machine}".'
        fix = f"Install python3 on the node. muster brings its own only for {listed(node_archives.SUBDIRS)}."
        raise failure("No Python for the node", detail, fix)

    def install(prefix: Path) -> list[Path]:
        toolchain.install(PACKAGES, prefix, node_archives.platform_of(machine), only=["python", *_LIBRARY_PACKAGES])
        programs = [prefix / "bin/python3", prefix / f"bin/python{_VERSION}"]
        libraries = [path for name in _LIBRARIES for path in sorted(prefix.glob(f"lib/{name}.so.*"))]
        return [*programs, *libraries, *_kept_files(prefix / f"lib/python{_VERSION}")]

    recipe = hashlib.sha256(repr((PACKAGES, _LIBRARIES, _LEFT_OUT)).encode()).hexdigest()[:8]
    archive = toolchain.cache_folder() / "node-python" / f"python-{_VERSION}-{machine}-{recipe}.tar"
    return node_archives.build_once(archive, "Python", machine, "install python3 on the nodes", install)


def _kept_files(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if not any(fnmatchcase(path.name, pattern) for pattern in _LEFT_OUT):
            yield from _kept_files(path) if path.is_dir() else [path]
