"""The programs that muster runs: from PATH, or else installed once into the user's cache."""

import contextlib
import fcntl
import os
import shutil
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import platformdirs

from muster.schemas.diagnostics import failure

if TYPE_CHECKING:
    from rattler import RepoDataRecord

OLDEST_PULUMI = "3.125.0"
PACKAGES = [f"pulumi-core >={OLDEST_PULUMI},<4", "openssh >=9", *(["bubblewrap"] if sys.platform == "linux" else [])]

_fetching = threading.Lock()


class Platform(NamedTuple):
    """A machine other than this one, in conda's terms."""

    subdir: str
    virtual_packages: Mapping[str, str]  # versions, by name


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
    with fetch_lock("tools", f"the tools into {_prefix()}"):
        if _finished_marker().exists():
            return
        print(f"Fetching Pulumi, OpenSSH and bubblewrap into {_prefix()}, once.", file=sys.stderr)
        shutil.rmtree(_prefix(), ignore_errors=True)
        with explained("Cannot fetch the tools", "put pulumi, sshd and bwrap on PATH"):
            install(PACKAGES, _prefix())
        _finished_marker().touch()


@contextlib.contextmanager
def fetch_lock(name: str, what: str) -> Iterator[None]:
    """Lets one thread of one muster at a time fetch into the cache."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    with _fetching, (cache_folder() / f"{name}.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:  # no timeout: a download can be slow, and the other muster may be suspended
            print(f"Waiting for another muster, which is fetching {what}.", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def explained(summary: str, alternative: str) -> Iterator[None]:
    """Turns a failed fetch into a diagnostic."""
    try:
        yield
    except Exception as problem:  # rattler's errors share no base class
        fix = f"Check the network, set MUSTER_CONDA_CHANNEL to a mirror, or {alternative}."
        raise failure(summary, str(problem).strip(), fix) from None


def solve(channel: str, packages: Sequence[str], platform: Platform | None = None) -> "list[RepoDataRecord]":
    """Returns the packages with all that they depend on, for this machine unless a platform is given."""
    import asyncio

    import rattler

    gateway = rattler.Gateway(cache_dir=cache_folder() / "channels")
    if not platform:
        return asyncio.run(
            rattler.solve([channel], packages, gateway, virtual_packages=rattler.VirtualPackage.detect())
        )
    subdirs = [rattler.Subdir(platform.subdir), rattler.Subdir("noarch")]
    virtual = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in platform.virtual_packages.items()
    ]
    return asyncio.run(rattler.solve([channel], packages, gateway, subdirs, virtual_packages=virtual))


def install(
    packages: Sequence[str],
    prefix: Path,
    platform: Platform | None = None,
    only: Collection[str] = (),
    runs_from: str = "/nonexistent",
) -> None:
    """Installs packages from the user's channel. `only` names those to keep, of them and their dependencies.

    `runs_from` is the path that is built into another platform's programs. OpenSSL loads settings and modules from it,
    so no other user of that machine may own it.
    """
    import asyncio

    import rattler

    records = solve(os.environ.get("MUSTER_CONDA_CHANNEL") or "conda-forge", packages, platform)
    installing = rattler.install(
        [record for record in records if not only or record.name.normalized in only],
        prefix,
        cache_dir=cache_folder() / "packages",
        platform=rattler.Subdir(platform.subdir) if platform else None,
        alternative_target_prefix=runs_from if platform else None,
        show_progress=not platform,
    )
    asyncio.run(installing)
