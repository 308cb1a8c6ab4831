"""Lets confined nodes, which see only system folders, run a framework from the mirror."""

from tests.support.mirror import CACHE

_SEEN_AT = "/usr/local/src"


def with_framework(lab, prefix, command):
    """A wrapper, in which this machine has the prefix's `python` and command, and no network but loopback."""
    python = f"exec {_SEEN_AT}/bin/python"
    for name, line in {"python": python, command: f"{python} {_SEEN_AT}/bin/{command}"}.items():
        lab.write(f"sbin/{name}", f'#!/bin/sh\n{line} "$@"\n', mode=0o755)
    passwd = lab.write("passwd", f"someone:x:1000:1000::{lab.env['HOME']}:/bin/bash\n")
    words = [CACHE / "muster/tools/bin/bwrap", "--unshare-user", "--uid", "1000", "--gid", "1000", "--unshare-net"]
    words += ["--dev-bind", "/", "/", "--ro-bind", passwd, "/etc/passwd"]
    return [*words, "--ro-bind", prefix, _SEEN_AT, "--ro-bind", lab.project / "sbin", "/usr/local/sbin"]
