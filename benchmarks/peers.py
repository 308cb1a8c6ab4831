"""Installs the tools that muster is timed beside."""

import asyncio
import importlib.metadata
import subprocess
import sys
from pathlib import Path

import rattler

PEERS = Path(sys.prefix, "peers")
PROGRAMS = PEERS / "conda/bin"
PYTHON_TOOLS = PEERS / "python/bin"
PULUMI_SDK = PEERS / "pulumi/bin"  # by itself, or Pulumi would fetch a plugin for each cloud's package


async def install_programs():
    packages = ["opentofu", "rsync", "openssh", "pulumi-sdk-python"]
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, PROGRAMS.parent, show_progress=False)


def install_python_tools(folder, *packages):
    uv, python = Path(sys.executable).with_name("uv"), folder / "python"
    subprocess.run([uv, "venv", "-q", "--clear", "--python", sys.executable, folder.parent], check=True)
    subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "--python", python, *packages], check=True)


if __name__ == "__main__":
    asyncio.run(install_programs())
    install_python_tools(PYTHON_TOOLS, "pyinfra", "ansible-core")
    install_python_tools(PULUMI_SDK, f"pulumi=={importlib.metadata.version('pulumi')}", "pip")
