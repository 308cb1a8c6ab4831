"""Installs and runs rclone, which reaches buckets with the machine's own role.

A place is `gs`, or else S3's region. `public-gs` and `public-s3` use no credentials.
"""

from __future__ import annotations

from . import context, packages, programs
from .context import NODE
from .messages import Refused
from .programs import Finished

_NEWER_VERSION = "v1.68.2"
_ROLE_DELAY = 180  # seconds that a new role may take to reach the machine


def command(place: str, *arguments: str) -> list[str]:
    """Returns the words that run rclone, with `bucket:` for that place."""
    settings = {"ENV_AUTH": "true", "NO_CHECK_BUCKET": "true"}
    if place.startswith("public-"):
        settings.update(ENV_AUTH="false", ANONYMOUS="true")
    if place in ("gs", "public-gs"):
        settings.update(TYPE="google cloud storage", BUCKET_POLICY_ONLY="true")
    else:
        settings.update(TYPE="s3", PROVIDER="AWS", REGION="" if place == "public-s3" else place)
    variables = (f"RCLONE_CONFIG_BUCKET_{name}={value}" for name, value in settings.items())
    return ["env", "RCLONE_CONFIG=/dev/null", *variables, "rclone", *arguments]


def run(place: str, *arguments: str, stdin: bytes = b"") -> Finished:
    return programs.run(*command(place, *arguments), stdin=stdin, is_slow=True)


def await_access(place: str, source: str) -> bool:
    """Waits until the bucket can be read. Returns whether anything is at that path."""
    for _ in context.polling(_ROLE_DELAY, first=3, longest=3):
        context.require_caller()
        listing = run(
            place, "lsf", "--max-depth", "1", "--retries", "1", "--low-level-retries", "2", f"bucket:{source}"
        )
        if listing.ok:
            break
    return bool(listing.require(f"Cannot read the bucket {source}").stdout)


def provide(*, needs_fuse: bool) -> None:
    if _is_current() and (not needs_fuse or programs.find("fusermount3") or programs.find("fusermount")):
        return
    if not packages.provide("rclone", "fuse3"):
        raise Refused(
            "Buckets need rclone 1.57 and FUSE, which muster installs only with sudo and apt-get. "
            "Use an image that has them."
        )
    if not _is_current():
        _install_newer()


def _is_current() -> bool:
    return "--stat" in programs.run("rclone", "lsjson", "--help").text


def _install_newer() -> None:
    """Installs rclone's own package. Ubuntu before 24.04, which TPUs run, has one that is too old."""
    package, processor = NODE / "rclone.deb", programs.run("dpkg", "--print-architecture").text
    url = f"https://downloads.rclone.org/{_NEWER_VERSION}/rclone-{_NEWER_VERSION}-linux-{processor}.deb"
    problem = "Buckets need rclone 1.57, which this system's packages lack, and it cannot be"
    try:
        programs.run("curl", "-fsSL", "--retry", "5", "-o", package, url, is_slow=True).require(f"{problem} downloaded")
        packages.install(str(package)).require(f"{problem} installed")
    finally:
        package.unlink(missing_ok=True)
