"""A container engine for each confined node: this machine's podman, rootless, with a store on the node's own disk."""

import shlex
import shutil
from pathlib import Path

from muster.stacks.local import sandbox

# A node has one user id, no cgroups, and a /proc that cannot be mounted again for a private pid namespace.
_SETTINGS = {
    "containers.conf": (
        '[containers]\npidns = "host"\nlog_driver = "k8s-file"\ndefault_ulimits = []\n'
        '[engine]\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\nlock_type = "file"\n{runtime}'
        f'[network]\nnetwork_config_dir = "{sandbox.HOME}/.config/containers/networks"\n'
    ),
    "policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}\n',
}


def find() -> Path | None:
    return Path(found).resolve() if (found := shutil.which("podman")) else None


def install(podman: Path, root: Path) -> None:
    """Installs podman on a node, also as `docker`: this machine's Docker would bind the wrong folders."""
    settings = root / sandbox.HOME.lstrip("/") / ".config/containers"
    settings.mkdir(parents=True, exist_ok=True)
    runtime = 'runtime = "runc"\n' if podman.with_name("runc").exists() else ""  # crun refuses hybrid cgroups
    for name, text in _SETTINGS.items():
        if not (settings / name).exists():
            (settings / name).write_text(text.replace("{runtime}", runtime))
    start = f"PATH={shlex.quote(str(podman.parent))}:$PATH exec {shlex.quote(str(podman))}"
    for name in ("podman", "docker"):
        wrapper = root / sandbox.CONFIG.lstrip("/") / "bin" / name
        wrapper.write_text(f'#!/bin/sh\n{start} --log-level fatal --storage-opt ignore_chown_errors=true "$@"\n')
        wrapper.chmod(0o755)
