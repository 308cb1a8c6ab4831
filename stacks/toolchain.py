"""The programs that muster runs: from PATH, or else installed once into the user's cache."""

import fcntl
import os
import shutil
import sys
from pathlib import Path

import platformdirs

from muster.schemas.diagnostics import failure

OLDEST_PULUMI = "3.125.0"
PACKAGES = [f"pulumi-core >={OLDEST_PULUMI},<4", "openssh >=9", *(["bubblewrap"] if sys.platform == "linux" else [])]


def cache_folder() -> Path:
    return platformdirs.user_cache_path("muster")


def find(program: str) -> Path | None:
    """Returns the program's path if it is already installed. Downloads nothing."""
    if on_path := shutil.which(program):
        return Path(on_path).absolute()
    cached = _prefix() / "bin" / program
    return cached if _finished_marker().exists() and cached.exists() else None


def require(program: str) -> Path:
    if not (path := find(program)):
        _install()
    return path or _prefix() / "bin" / program


def _prefix() -> Path:
    return cache_folder() / "tools"


def _finished_marker() -> Path:
    return _prefix() / ".complete"


def _install() -> None:
    import asyncio

    import rattler

    channel = os.environ.get("MUSTER_CONDA_CHANNEL") or "conda-forge"

    async def fetch() -> None:
        gateway = rattler.Gateway(cache_dir=cache_folder() / "channels")
        records = await rattler.solve([channel], PACKAGES, gateway, virtual_packages=rattler.VirtualPackage.detect())
        await rattler.install(records, _prefix(), cache_dir=cache_folder() / "packages", show_progress=True)

    cache_folder().mkdir(parents=True, exist_ok=True)
    with (cache_folder() / "tools.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # no timeout: a download can be slow, and the other muster may be suspended
            print(f"Waiting for another muster, which is fetching the tools into {_prefix()}.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if _finished_marker().exists():
            return
        print(f"Fetching Pulumi, OpenSSH and bubblewrap into {_prefix()}, once.", file=sys.stderr)
        shutil.rmtree(_prefix(), ignore_errors=True)
        try:
            asyncio.run(fetch())
        except Exception as problem:  # rattler's errors share no base class
            fix = "Check the network, set MUSTER_CONDA_CHANNEL to a mirror, or put pulumi, sshd and bwrap on PATH."
            raise failure("Cannot fetch the tools", str(problem), fix) from None
        _finished_marker().touch()
