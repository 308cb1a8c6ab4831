"""Installs the tools that muster is timed beside."""

import asyncio
import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import rattler

PEERS = Path(sys.prefix, "peers")
PROGRAMS = PEERS / "conda/bin"
PYTHON_TOOLS = PEERS / "python/bin"
PULUMI_SDK = PEERS / "pulumi/bin"  # by itself, or Pulumi would fetch a plugin for each cloud's package
SKYPILOT_VERSION = "0.14.3"
SKY = PEERS / "skypilot/bin/sky"
SEEDS = ["pip", "setuptools<70", "wheel"]
"""What SkyPilot needs to build a wheel of itself, and to make an environment on a node."""
FOR_SLURM = PEERS / "slurm"
"""What SkyPilot needs on a Slurm cluster that has no way out."""
ON_SLURM = "/opt/peers"
"""Where the cluster's hosts have that."""

_UV = Path(sys.executable).with_name("uv")


async def install_programs(prefix, *packages, seen_at=None):
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, alternative_target_prefix=seen_at, show_progress=False)


def install_python_tools(folder, *packages):
    python = folder / "python"
    subprocess.run([_UV, "venv", "-q", "--clear", "--python", sys.executable, folder.parent], check=True)
    subprocess.run([_UV, "pip", "install", "-q", "--compile-bytecode", "--python", python, *packages], check=True)


def fetch_for_slurm():
    shutil.rmtree(FOR_SLURM, ignore_errors=True)
    conda = FOR_SLURM / "conda"
    asyncio.run(install_programs(conda, "python 3.10.*", "pip", "rsync", seen_at=f"{ON_SLURM}/conda"))
    python = conda / "bin/python3.10"
    # The hosts see it read-only, so each process would compile again what it imports.
    subprocess.run([python, "-m", "compileall", "-qq", "-x", "/(test|tests)/", conda / "lib/python3.10"], check=True)
    wheels = [f"skypilot[slurm,remote]=={SKYPILOT_VERSION}", *SEEDS]
    subprocess.run([python, "-m", "pip", "wheel", "-q", "-w", FOR_SLURM / "wheels", *wheels], check=True)
    shutil.copy(_UV, FOR_SLURM)
    programs = FOR_SLURM / "bin"
    programs.mkdir()
    for name in ("python3.10", "rsync"):
        (programs / name).symlink_to(f"../conda/bin/{name}")
    # SkyPilot pipes uv's installer from curl to a shell.
    installer = f'mkdir -p "$UV_INSTALL_DIR" && ln -sf {ON_SLURM}/uv "$UV_INSTALL_DIR"'
    (programs / "curl").write_text(f"#!/bin/bash\n[[ $* == */uv/install.sh ]] && echo '{installer}'\n")
    (programs / "curl").chmod(0o755)


if __name__ == "__main__":
    asyncio.run(install_programs(PROGRAMS.parent, "opentofu", "rsync", "openssh", "pulumi-sdk-python"))
    install_python_tools(PYTHON_TOOLS, "pyinfra", "ansible-core")
    install_python_tools(PULUMI_SDK, f"pulumi=={importlib.metadata.version('pulumi')}", "pip")
    install_python_tools(SKY.parent, f"skypilot[kubernetes,slurm]=={SKYPILOT_VERSION}", "pip")
    fetch_for_slurm()
