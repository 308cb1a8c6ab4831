"""OpenSSH for pods, whose images need not have it."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from muster.schemas.diagnostics import failure, listed
from muster.stacks import node_archives, toolchain
from muster.stacks.kubernetes.names import FOLDER

PACKAGES = ["openssh >=10", "nss_wrapper"]
PREFIX = f"{FOLDER}/ssh"
_FILES = (
    "bin/sshd",
    "bin/ssh",
    "bin/scp",
    "bin/ssh-keygen",
    "libexec/sshd-session",
    "libexec/sshd-auth",
    "lib/libnss_wrapper.so",
)


def archive_for(machine: str) -> Path:
    """Returns a compressed tar for a pod with this `uname -m`, which works when it is unpacked in PREFIX."""
    if machine not in node_archives.SUBDIRS:
        fix = f"Choose nodes with {listed(node_archives.SUBDIRS)}, through a nodeSelector in pod_config."
        raise failure("No sshd for the pod", f'Its processor is "{machine}".', fix)

    def install(prefix: Path) -> list[Path]:
        toolchain.install(PACKAGES, prefix, node_archives.platform_of(machine), runs_from=PREFIX)
        needed: dict[Path, None] = {}
        for name in _FILES:
            _add_with_libraries(prefix / name, prefix / "lib", needed)
        return list(needed)

    recipe = hashlib.sha256(repr((PACKAGES, _FILES, PREFIX)).encode()).hexdigest()[:8]
    archive = toolchain.cache_folder() / "pod-openssh" / f"openssh-{machine}-{recipe}.tar.gz"
    return node_archives.build_once(archive, "OpenSSH", machine, "copy muster's cache from elsewhere", install)


def _add_with_libraries(file: Path, folder: Path, needed: dict[Path, None]) -> None:
    if file not in needed:
        needed[file] = None
        for other in [file.with_name(file.readlink().name)] if file.is_symlink() else _named_in(file, folder):
            _add_with_libraries(other, folder, needed)


def _named_in(program: Path, folder: Path) -> Iterator[Path]:
    """Yields the libraries that a program names. A client may have no `ldd` for the pod's platform."""
    content = program.read_bytes()
    return (path for path in sorted(folder.glob("lib*.so.*")) if b"\0%s\0" % path.name.encode() in content)
