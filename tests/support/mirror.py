"""Downloads, before any test runs, what the tests install: conda packages and wheels."""

import asyncio
import os
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

import rattler
from rattler.index import index_fs

from muster.engine.agent import micromamba
from muster.stacks import node_archives, node_python, rclone, toolchain
from muster.stacks.kubernetes import openssh

CHECKOUT = Path(__file__).resolve().parents[2]
MIRROR = Path(sys.prefix, "mirror").resolve()
CHANNEL = MIRROR / "conda"
NODE_CHANNEL = MIRROR / "node-conda"
WHEELS = MIRROR / "wheels"
AWS_TOOLS = MIRROR / "aws"
GCP_TOOLS = MIRROR / "gcp"
CI_TOOLS = MIRROR / "ci"
RAY = MIRROR / "ray"
TORCH = MIRROR / "torch"
PODMAN = MIRROR / "podman"
SEAWEEDFS = MIRROR / "seaweedfs"
OLDEST_PYTHON = MIRROR / "oldest-python"
NEWEST_PYTHON = MIRROR / "newest-python"
CACHE = MIRROR / "cache"
MACHINE = os.uname().machine
NODE_PACKAGES = [f"micromamba =={micromamba.VERSION} 0", "conda", "uv", "pip", "python 3.12.*"]
PROGRAMS = {
    AWS_TOOLS: ["terraform-provider-aws ==6.46.0", "rclone", "libfuse3"],
    GCP_TOOLS: ["terraform-provider-google ==7.33.0"],
    CI_TOOLS: ["actionlint", "opa >=1"],
    # From 2.54 a node dies unless its agents start in a fixed 15 seconds, too few beside the other tests.
    RAY: ["ray-core ==2.53.0"],
    PODMAN: ["podman >=5", "runc"],
    SEAWEEDFS: ["seaweedfs >=4.18"],
    TORCH: ["pytorch-cpu"],
    OLDEST_PYTHON: ["python 3.8.*"],
    NEWEST_PYTHON: ["python"],
}


def mirror_channel(channel, packages, platform=None):
    for record in toolchain.solve("conda-forge", packages, platform):
        file = channel / record.subdir / record.file_name
        file.parent.mkdir(parents=True, exist_ok=True)
        if not file.exists():
            urllib.request.urlretrieve(record.url, file)
    (channel / "noarch").mkdir(exist_ok=True)
    asyncio.run(index_fs(channel))


def install(prefix):
    asyncio.run(rattler.install(toolchain.solve("conda-forge", PROGRAMS[prefix]), prefix, show_progress=False))


def compile_bytecode(prefix):
    """Nodes see the prefix read-only, so each process would compile again what it imports."""
    # It fails on the few files that are not meant for this Python, and compiles the rest.
    subprocess.run([prefix / "bin/python", "-W", "ignore", "-m", "compileall", "-qq", "-j0", prefix / "lib"])


def mirror_wheels():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    pins = MIRROR / "pins.txt"
    pins.write_text("\n".join(re.findall(r"(?m)^([\w.-]+==.*?) *\\?$", (CHECKOUT / "requirements.lock").read_text())))
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    subprocess.run([sys.executable, "-m", "pip", "download", "-q", "-d", WHEELS, "-c", pins, *wanted], check=True)


def install_tools():
    environment = os.environ | {"XDG_CACHE_HOME": str(CACHE), "MUSTER_CONDA_CHANNEL": CHANNEL.as_uri(), "PATH": ""}
    script = (
        "from muster.stacks import node_python, rclone, toolchain\n"
        "from muster.stacks.kubernetes import openssh\n"
        f"toolchain.require('pulumi'); node_python.archive_for({MACHINE!r}); openssh.archive_for({MACHINE!r})\n"
        f"rclone.program(); rclone.archive_for({MACHINE!r})"
    )
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


if __name__ == "__main__":
    shutil.rmtree(MIRROR, ignore_errors=True)
    mirror_channel(CHANNEL, toolchain.PACKAGES)
    mirror_channel(CHANNEL, rclone.PACKAGES)
    for packages in (node_python.PACKAGES, openssh.PACKAGES, rclone.NODE_PACKAGES):
        mirror_channel(CHANNEL, packages, node_archives.platform_of(MACHINE))
    mirror_channel(NODE_CHANNEL, NODE_PACKAGES)
    for prefix in PROGRAMS:
        install(prefix)
    for prefix in (RAY, TORCH, OLDEST_PYTHON, NEWEST_PYTHON):
        compile_bytecode(prefix)
    mirror_wheels()
    install_tools()
