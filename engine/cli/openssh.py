"""ssh, ssh-config and cp, which hand over to OpenSSH's own clients."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import click

from muster.engine.cli import common
from muster.schemas.diagnostics import failure
from muster.stacks import toolchain

_rank = click.option("--rank", type=int, default=0, help="Default: 0, the head.")


def _prepare(name: str, rank: int) -> tuple[Path, str]:
    """Returns an ssh_config file, which lasts as long as the command, and the node's private folder."""
    from muster.engine.jobs import connect
    from muster.engine.nodes.openssh import temporary_folder, write_config

    store = common.open_store()
    with connect.connected(store, store.require(name)) as fleet:
        (node,) = connect.running_nodes(fleet, [rank])
        node.connect()
        folder = click.get_current_context().with_resource(temporary_folder())
        return write_config(fleet.state, fleet.keys, folder), node.folder


def _hand_over(command: list[str]) -> int:
    """Runs the client, passes signals on to it, and returns its status as a shell would."""
    client = subprocess.Popen(command)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda received, _: client.send_signal(received))
    # If muster is killed, this shell's input closes with no line, and it ends the client and its tunnels.
    watch, quiet = ["/bin/sh", "-c", 'read -r line || kill "$0"', str(client.pid)], subprocess.DEVNULL
    watcher = subprocess.Popen(watch, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    status = client.wait()
    watcher.communicate(b"\n")
    return status if status >= 0 else 128 - status


@click.command()
@click.argument("name")
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
@click.option("-L", "forwards", metavar="PORT", multiple=True, help="Forward PORT, LOCAL:REMOTE or ssh's own form.")
@common.options(_rank, common.where)
def ssh(name: str, words: tuple[str, ...], forwards: tuple[str, ...], rank: int) -> int:
    """Log in to a node, with the variables and PATH that run has."""
    config, folder = _prepare(name, rank)
    command = [
        str(toolchain.require("ssh")),
        "-F",
        str(config),
        "-o",
        "ExitOnForwardFailure=yes",
        "-o",
        "LogLevel=ERROR",
    ]
    for forward in forwards:
        parts = forward.split(":")
        command += ["-L", forward if len(parts) > 2 else f"{parts[0]}:localhost:{parts[-1]}"]
    command += ["-t"] if os.isatty(0) and os.isatty(1) else []
    login = f'node=~/{folder}; . "$node/agent.sh"; login_shell "$0"'
    return _hand_over([*command, f"{name}-{rank}", shlex.join(["bash", "-c", login, " ".join(words)])])


@click.command("ssh-config")
@click.argument("names", nargs=-1)
@common.where
def ssh_config(names: tuple[str, ...]) -> None:
    """Print ~/.ssh/config entries: NAME for the head, and NAME-RANK for each node."""
    from muster.engine.jobs import connect
    from muster.engine.nodes.openssh import write_config

    store = common.open_store()
    states = [store.require(name) for name in dict.fromkeys(names)] if names else store.states()
    ranks = {f"{state.name}-{member.rank}".lower(): state.name for state in states for member in state.members}
    for name in (state.name for state in states if state.name.lower() in ranks):
        detail = f"{name} is both a cluster and a node of {ranks[name.lower()]}, and ssh would take the first."
        raise failure("Two hosts of one name", detail, "Ask for each cluster by itself, and keep them in two files.")
    for state in states:
        connect.allow_own_logins(store, state)
        with connect.connected(store, state) as fleet:
            click.echo(write_config(fleet.state, fleet.keys).read_text(), nl=False)


@click.command()
@click.argument("source")
@click.argument("target")
@common.options(_rank, common.where)
def cp(source: str, target: str, rank: int) -> None:
    """Copy a file or folder to or from a node. One side is NAME:PATH, where PATH starts at the home."""
    remote = [side for side in (source, target) if ":" in side and "/" not in side.partition(":")[0]]
    if len(remote) != 1:
        raise failure("Cannot copy", "Exactly one side must be on a node.", "Write it like train:sky_workdir/out ./out")
    name, _, path = remote[0].partition(":")
    config, _ = _prepare(name, rank)
    on_node = f"{name}-{rank}:{path.removeprefix('~').lstrip('/') if path.startswith('~') else path}"
    sides = [on_node if side == remote[0] else side for side in (source, target)]
    scp = [str(toolchain.require("scp")), "-S", str(toolchain.require("ssh")), "-F", str(config), "-r", "-p", "--"]
    if subprocess.run([*scp, *sides], check=False).returncode:
        raise failure("Cannot copy", "scp failed, for the reason above.", "Check both paths.")
