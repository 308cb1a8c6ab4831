"""Installs the system's packages, on a node that has apt-get and passwordless sudo."""

from __future__ import annotations

from . import context, programs
from .programs import Finished

_PAUSES = (5, 10, 15, 20, 25)
_APT_INSTALL = ("apt-get", "-o", "DPkg::Lock::Timeout=300", "install", "-qq", "-y")


def provide(*names: str) -> bool:
    """Installs packages by name. Returns False if this node has no means to, and refuses if apt keeps failing."""
    if not (programs.find("apt-get") and programs.run("sudo", "-n", "true").ok):
        return False
    # A machine that has just booted may still be running apt itself.
    for pause in _PAUSES:
        if _update_and_install(*names).ok:
            return True
        context.sleep(pause)
    _update_and_install(*names).require(f"Cannot install {' and '.join(names)}")
    return True


def install(*packages: str) -> Finished:
    """Installs packages, by name or from files, with the lists that apt has."""
    return programs.run("sudo", "-n", "env", "DEBIAN_FRONTEND=noninteractive", *_APT_INSTALL, *packages, is_slow=True)


def _update_and_install(*names: str) -> Finished:
    updated = programs.run("sudo", "-n", "apt-get", "update", "-qq", is_slow=True)
    return install(*names) if updated.ok else updated
