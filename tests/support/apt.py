"""Unpacks Debian's packages for the rigs, so that this machine gains none."""

import os
import shutil
import subprocess
import sys


def run(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, **options).stdout


class Apt:
    """Unpacks Debian's packages, with package lists of its own. No package's scripts run."""

    def __init__(self, scratch):
        if not shutil.which("apt-get"):
            sys.exit("The rigs need Debian or Ubuntu.")
        self._cache = scratch / "cache"
        for folder in ("lists/partial", "cache/archives/partial"):
            (scratch / folder).mkdir(parents=True)
        settings = [f"Dir::State::lists={scratch}/lists", f"Dir::Cache={self._cache}", "Debug::NoLocking=1"]
        self._apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", *(f"-o{setting}" for setting in settings)]
        run(*self._apt, "update")

    def unpack(self, packages, root, *, beside_this_machines=False):
        """Unpacks them with all that they need, or with what this machine lacks of that."""
        status = [] if beside_this_machines else [f"-oDir::State::status={os.devnull}"]
        run(*self._apt, *status, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
        for part in ("bin", "sbin", "lib", "lib64"):
            (root / "usr" / part).mkdir(parents=True)
            (root / part).symlink_to(f"usr/{part}")
        for package in self._cache.glob("archives/*.deb"):
            run("tar", "-x", "-C", root, "--keep-directory-symlink", input=run("dpkg-deb", "--fsys-tarfile", package))
            package.unlink()
        return root
