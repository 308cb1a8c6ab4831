"""rclone for this machine and for nodes that lack it, fetched once into the user's cache."""

import hashlib
import shutil
import sys
from pathlib import Path

from muster.schemas.diagnostics import failure, listed
from muster.stacks import node_archives, toolchain

PACKAGES = ["rclone >=1.68"]
NODE_PACKAGES = [*PACKAGES, "libfuse3", "ca-certificates"]
_NODE_FILES = {"bin/rclone": "bin/rclone", "sbin/fusermount3": "libexec/fusermount3", "ssl/cacert.pem": "cacert.pem"}


def program() -> Path:
    """Returns this machine's rclone."""
    if on_path := shutil.which("rclone"):
        return Path(on_path).absolute()
    prefix = toolchain.cache_folder() / "rclone"
    finished = prefix / ".complete"
    with toolchain.fetch_lock("rclone", f"rclone into {prefix}"):
        if not finished.exists():
            print(f"Fetching rclone into {prefix}, once.", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            with toolchain.explained("Cannot fetch rclone", "put rclone on PATH"):
                toolchain.install(PACKAGES, prefix)
            finished.touch()
    return prefix / "bin/rclone"


def archive_for(machine: str) -> Path:
    """Returns a compressed tar for a Linux node with this `uname -m`. Its programs run from any folder."""
    if machine not in node_archives.SUBDIRS:
        detail = f'The node has no rclone 1.57 or later, and its processor is "{machine}".'
        fix = f"Install rclone on the node. muster brings its own only for {listed(node_archives.SUBDIRS)}."
        raise failure("No rclone for the node", detail, fix)

    def install(prefix: Path) -> list[Path]:
        toolchain.install(NODE_PACKAGES, prefix, node_archives.platform_of(machine))
        (prefix / "libexec").mkdir(exist_ok=True)
        return [(prefix / installed).rename(prefix / packed) for installed, packed in _NODE_FILES.items()]

    recipe = hashlib.sha256(repr((NODE_PACKAGES, _NODE_FILES)).encode()).hexdigest()[:8]
    archive = toolchain.cache_folder() / "node-rclone" / f"rclone-{machine}-{recipe}.tar.gz"
    return node_archives.build_once(archive, "rclone", machine, "install rclone on the nodes", install)
