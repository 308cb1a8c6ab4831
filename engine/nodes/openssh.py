"""Configuration for OpenSSH's own clients: `muster ssh`, `muster cp`, editors and scp."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from muster.engine.state.keys import ClusterKeys
from muster.engine.state.machine_settings import edit_endpoint
from muster.engine.state.model import ClusterState
from muster.stacks.transport import ssh_client


def write_config(state: ClusterState, keys: ClusterKeys, folder: Path | None = None) -> Path:
    """Hosts are called NAME-RANK, and the head also NAME. The key lies unsealed beside the file."""
    folder = folder or _folder(state.lineage)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    escaped = str(folder).replace("%", "%%")
    blocks, known_hosts = [], []
    for member in state.members:
        if not (member.running and (endpoint := member.host.endpoint)):
            continue
        endpoint = edit_endpoint(endpoint, keys.reveal)
        names = [state.name] * (member.rank == 0) + [f"{state.name}-{member.rank}"]
        if endpoint.route:
            blocks.append(ssh_client.config_for(names, endpoint.route, folder / "config"))
            continue
        known_hosts += [f"{member.id} {member.host.host_key}\n"] if member.host.host_key else []
        options = {
            "HostName": endpoint.address,
            "Port": endpoint.port,
            "User": endpoint.user,
            "ProxyCommand": endpoint.proxy_command,
            "IdentityFile": f'"{escaped}/key"',
            "IdentitiesOnly": "yes",
            "HostKeyAlias": member.id,
            "UserKnownHostsFile": f'"{escaped}/known_hosts"',
            "StrictHostKeyChecking": "yes" if member.host.host_key else "accept-new",
        }
        lines = "".join(f"  {name} {value}\n" for name, value in options.items() if value)
        blocks.append(f"Host {' '.join(names)}\n{lines}")
    for name, text in (
        ("key", keys.client.private()),
        ("known_hosts", "".join(known_hosts)),
        ("config", "".join(blocks)),
    ):
        draft = folder / f"{name}.{os.getpid()}"
        draft.touch(mode=0o600)
        draft.write_text(text)
        draft.replace(folder / name)
    return folder / "config"


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A private folder for one command's key. A shell removes it once its input closes, even if muster is killed."""
    folder = tempfile.mkdtemp(prefix="muster-ssh-")
    command = ["/bin/sh", "-c", 'read -r line; command -p rm -rf -- "$0"', folder]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield Path(folder)


def remove_config(lineage: str) -> None:
    shutil.rmtree(_folder(lineage), ignore_errors=True)


def _folder(lineage: str) -> Path:
    return platformdirs.user_state_path("muster") / "ssh" / lineage
