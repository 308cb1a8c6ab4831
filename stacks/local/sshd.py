"""Writes a local node's keys, home and sshd settings to its disk.

`root` is the disk as this machine sees it, and `seen_root` as the node does.
"""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from muster.stacks import toolchain
from muster.stacks.local import sandbox
from muster.stacks.machines import Endpoint

_CONFIG, _HOME = sandbox.CONFIG.lstrip("/"), sandbox.HOME.lstrip("/")


def lay_out(root: Path, seen_root: Path, public_key: str) -> None:
    """Creates the node's folders and keys. The host key and the home's files are made only at the first boot."""
    config, home = root / _CONFIG, root / _HOME
    for folder in (config / "bin", home, root / "tmp", root / "var/tmp"):
        folder.mkdir(parents=True, exist_ok=True)
    if not (config / "host_key").exists():
        keygen = [str(toolchain.require("ssh-keygen")), "-q", "-t", "ed25519", "-N", ""]
        subprocess.run([*keygen, "-f", config / "host_key"], check=True)
        programs = shlex.quote(str(seen_root / _CONFIG / "bin"))
        (home / ".profile").write_text(f'PATH={programs}:$PATH\n. "$HOME/.bashrc"\n')
        (home / ".bashrc").touch()
    # ssh looks for its configuration in the account's home, which is not an unconfined node's.
    wrapper, ssh = config / "bin/ssh", shlex.quote(str(toolchain.require("ssh").resolve()))
    wrapper.write_text(f'#!/bin/sh\nexec {ssh} -F "$HOME/.ssh/config" "$@"\n')
    wrapper.chmod(0o755)
    (config / "bin/bash").unlink(missing_ok=True)
    if not shutil.which("bash", path=sandbox.SYSTEM_PATH):
        (config / "bin/bash").symlink_to(sandbox.find_bash())
    (config / "authorized_keys").write_text(public_key + "\n")


def configure(root: Path, seen_root: Path, endpoint: Endpoint, extra_env: Mapping[str, str]) -> list[str]:
    """Returns the command that runs the server. `extra_env` is added to every login."""
    sshd, config, home = toolchain.require("sshd"), seen_root / _CONFIG, seen_root / _HOME
    variables = {"HOME": home, "PATH": f"{config / 'bin'}:{sandbox.SYSTEM_PATH}", "LANG": "C.UTF-8", **extra_env}
    settings = [
        f"ListenAddress {endpoint.address}:{endpoint.port}",
        f'HostKey "{config}/host_key"',
        f'AuthorizedKeysFile "{config}/authorized_keys" "{home}/.ssh/authorized_keys"',
        f'Subsystem sftp internal-sftp -d "{home}"',
        "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
        "AuthenticationMethods publickey",
        "AcceptEnv LC_MUSTER_*",
        "PidFile none",
        "StrictModes no",
        "MaxStartups 200",
        "PrintMotd no",
        "KexAlgorithms -sntrup761*",  # which costs OpenSSH 9 a tenth of a second, and protects nothing on loopback
    ]
    if _has_penalties(sshd):  # all clients come from loopback, so one port probe would lock out the rest
        settings.append("PerSourcePenalties no")
    (root / _CONFIG / "sshd_config").write_text("\n".join(settings) + "\n")
    return [str(sshd.resolve()), "-D", "-e", "-f", str(config / "sshd_config")]


def _has_penalties(sshd: Path) -> bool:
    trial = [str(sshd), "-t", "-f", os.devnull, "-o", "PerSourcePenalties=no"]
    return b"Bad configuration option" not in subprocess.run(trial, capture_output=True, check=False).stderr
