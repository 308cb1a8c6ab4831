"""ssh, ssh-config and cp, which use OpenSSH's own clients."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

from muster.engine.api.targets import PathLike, open_store
from muster.engine.jobs import connect
from muster.engine.nodes.openssh import temporary_folder, write_config
from muster.engine.state.store import Store
from muster.schemas.diagnostics import failure
from muster.stacks import toolchain


@contextlib.contextmanager
def ssh_command(
    name: str,
    *words: str,
    state: PathLike | None = None,
    rank: int = 0,
    forwards: Iterable[str] = (),
    tty: bool = False,
) -> Iterator[list[str]]:
    """Yields the `ssh` command line that logs in to a node, or runs `words` there. It works until the block ends."""
    with _temporary_config(open_store(state), name, rank) as (config, folder):
        command = [str(toolchain.require("ssh")), "-F", str(config)]
        command += ["-o", "ExitOnForwardFailure=yes", "-o", "LogLevel=ERROR"]
        for forward in forwards:
            parts = forward.split(":")
            command += ["-L", forward if len(parts) > 2 else f"{parts[0]}:localhost:{parts[-1]}"]
        if tty:
            command.append("-t")
        login = f'node=~/{folder}; . "$node/agent.sh"; login_shell "$0"'
        yield [*command, f"{name}-{rank}", shlex.join(["bash", "-c", login, " ".join(words)])]


def ssh_config(*names: str, state: PathLike | None = None) -> Iterator[str]:
    """Yields each cluster's ~/.ssh/config entries: NAME for the head, and NAME-RANK for each node."""
    store = open_store(state)
    states = [store.require(name) for name in dict.fromkeys(names)] if names else store.states()
    ranks = {f"{stored.name}-{member.rank}".lower(): stored.name for stored in states for member in stored.members}
    for name in (stored.name for stored in states if stored.name.lower() in ranks):
        detail = f"{name} is both a cluster and a node of {ranks[name.lower()]}, and ssh would take the first."
        raise failure("Two hosts of one name", detail, "Ask for each cluster by itself, and keep them in two files.")
    for stored in states:
        connect.allow_own_logins(store, stored)
        with connect.connected(store, stored) as fleet:
            yield write_config(fleet.state, fleet.keys).read_text()


def copy(source: PathLike, target: PathLike, *, state: PathLike | None = None, rank: int = 0) -> None:
    """Copies a file or folder to or from a node. One side is NAME:PATH, where PATH starts at the home."""
    sides = [os.fspath(source), os.fspath(target)]
    remote = [side for side in sides if ":" in side and "/" not in side.partition(":")[0]]
    if len(remote) != 1:
        raise failure("Cannot copy", "Exactly one side must be on a node.", "Write it like train:sky_workdir/out ./out")
    name, _, path = remote[0].partition(":")
    if path.startswith("~"):
        path = path.removeprefix("~").lstrip("/")
    sides[sides.index(remote[0])] = f"{name}-{rank}:{path}"
    with _temporary_config(open_store(state), name, rank) as (config, _):
        scp = [str(toolchain.require("scp")), "-S", str(toolchain.require("ssh")), "-F", str(config), "-r", "-p", "--"]
        if subprocess.run([*scp, *sides], check=False).returncode:
            raise failure("Cannot copy", "scp failed, for the reason above.", "Check both paths.")


@contextlib.contextmanager
def _temporary_config(store: Store, name: str, rank: int) -> Iterator[tuple[Path, str]]:
    """Yields an ssh_config file, and the node's private folder."""
    with contextlib.ExitStack() as cleanup:
        with connect.connected(store, store.require(name)) as fleet:
            (node,) = connect.running_nodes(fleet, [rank])
            node.connect()
            found = write_config(fleet.state, fleet.keys, cleanup.enter_context(temporary_folder())), node.folder
        yield found
