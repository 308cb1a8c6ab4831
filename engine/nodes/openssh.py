"""Configuration for OpenSSH's own clients: `muster ssh`, `muster cp`, editors and scp."""

import contextlib
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from muster.engine.state.keys import KeyPair
from muster.engine.state.machine_settings import edit_endpoint
from muster.engine.state.model import ClusterState, Member
from muster.engine.state.private_files import write_private
from muster.schemas.machine_settings import Edit
from muster.stacks.transport import ssh_client


def host_names(cluster: str, rank: int) -> list[str]:
    return [cluster, f"{cluster}-0"] if rank == 0 else [f"{cluster}-{rank}"]


def write_config(
    state: ClusterState,
    client: KeyPair,
    reveal: Edit,
    tunnel_command: Callable[[Member], list[str]],
    folder: Path | None = None,
) -> Path:
    """Writes an ssh_config for the running hosts, with the key unsealed beside it."""
    folder = folder or _folder(state.lineage)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    escaped = str(folder).replace("%", "%%")
    blocks, known_hosts = [], _accepted_keys(state, folder)
    for member in state.members:
        if not (member.running and (endpoint := member.host.endpoint)):
            continue
        endpoint = edit_endpoint(endpoint, reveal)
        names = host_names(state.name, member.rank)
        if endpoint.route:
            blocks.append(ssh_client.config_for(names, endpoint.route, folder / "config"))
            continue
        known_hosts += [f"{member.id} {member.host.host_key}\n"] if member.host.host_key else []
        tunnel = shlex.join(tunnel_command(member)).replace("%", "%%")
        options = {
            "HostName": endpoint.address,
            "Port": endpoint.port,
            "User": endpoint.user,
            "ProxyCommand": tunnel or endpoint.proxy_command,
            "IdentityFile": f'"{escaped}/key"',
            "IdentitiesOnly": "yes",
            "HostKeyAlias": member.id,
            "UserKnownHostsFile": f'"{escaped}/known_hosts"',
            "HashKnownHosts": "no",
            "StrictHostKeyChecking": "yes" if member.host.host_key else "accept-new",
        }
        lines = "".join(f"  {option} {value}\n" for option, value in options.items() if value)
        blocks.append(f"Host {' '.join(names)}\n{lines}")
    write_private(folder / "key", client.private().encode())
    write_private(folder / "known_hosts", "".join(known_hosts).encode())
    write_private(folder / "config", os.fsencode("".join(blocks)))
    return folder / "config"


def _accepted_keys(state: ClusterState, folder: Path) -> list[str]:
    """Returns the host keys that ssh has pinned by itself, for the hosts that state has none for."""
    unpinned = {member.id for member in state.members if not member.host.host_key}
    with contextlib.suppress(OSError):
        lines = (folder / "known_hosts").read_text().splitlines(keepends=True)
        return [line for line in lines if line.partition(" ")[0] in unpinned]
    return []


def kept_key(lineage: str) -> str | None:
    """Returns the key that `ssh-config` has left unsealed."""
    with contextlib.suppress(OSError):
        return (_folder(lineage) / "key").read_text()
    return None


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


def configs_folder() -> Path:
    return platformdirs.user_state_path("muster") / "ssh"


def _folder(lineage: str) -> Path:
    return configs_folder() / lineage
