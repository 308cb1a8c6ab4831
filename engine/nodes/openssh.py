"""Configuration for OpenSSH's own clients: `muster ssh`, `muster cp`, editors and scp."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from muster.engine.nodes.fleet import Fleet
from muster.engine.state.machine_settings import edit_endpoint
from muster.engine.state.private_files import write_private
from muster.stacks.transport import ssh_client


def write_config(fleet: Fleet, folder: Path | None = None) -> Path:
    """Writes an ssh_config with the key unsealed beside it. Hosts are called NAME-RANK, and the head also NAME."""
    state, keys = fleet.state, fleet.keys
    folder = folder or _folder(state.lineage)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    escaped = str(folder).replace("%", "%%")
    blocks, known_hosts = [], []
    for member in state.members:
        if not (member.running and (endpoint := member.host.endpoint)):
            continue
        endpoint = edit_endpoint(endpoint, keys.reveal)
        name = f"{state.name}-{member.rank}"
        names = [state.name, name] if member.rank == 0 else [name]
        if endpoint.route:
            blocks.append(ssh_client.config_for(names, endpoint.route, folder / "config"))
            continue
        known_hosts += [f"{member.id} {member.host.host_key}\n"] if member.host.host_key else []
        options = {
            "HostName": endpoint.address,
            "Port": endpoint.port,
            "User": endpoint.user,
            "ProxyCommand": shlex.join(fleet.tunnel_command(member)).replace("%", "%%") or endpoint.proxy_command,
            "IdentityFile": f'"{escaped}/key"',
            "IdentitiesOnly": "yes",
            "HostKeyAlias": member.id,
            "UserKnownHostsFile": f'"{escaped}/known_hosts"',
            "StrictHostKeyChecking": "yes" if member.host.host_key else "accept-new",
        }
        lines = "".join(f"  {option} {value}\n" for option, value in options.items() if value)
        blocks.append(f"Host {' '.join(names)}\n{lines}")
    write_private(folder / "key", keys.client.private().encode())
    write_private(folder / "known_hosts", "".join(known_hosts).encode())
    write_private(folder / "config", os.fsencode("".join(blocks)))
    return folder / "config"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yields a private folder for one command's key. A shell removes it afterwards, even if muster is killed."""
    folder = tempfile.mkdtemp(prefix="muster-ssh-")
    command = ["/bin/sh", "-c", 'read -r line; command -p rm -rf -- "$0"', folder]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield Path(folder)


def remove_config(lineage: str) -> None:
    shutil.rmtree(_folder(lineage), ignore_errors=True)


def _folder(lineage: str) -> Path:
    return platformdirs.user_state_path("muster") / "ssh" / lineage
