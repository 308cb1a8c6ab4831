"""exec, ssh, ssh-config and cp, which log in to a cluster's nodes."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence

from muster.engine.agent import commands
from muster.engine.api.targets import PathLike, open_store
from muster.engine.events import Report, ignore
from muster.engine.jobs import connect
from muster.engine.nodes.fleet import succeeded
from muster.engine.nodes.node import Node
from muster.engine.nodes.openssh import write_config
from muster.engine.nodes.tasks import on_each
from muster.schemas.diagnostics import failure
from muster.stacks import toolchain
from muster.stacks.transport.link import ConnectionFailed


def execute(
    name: str,
    *words: str,
    state: PathLike | None = None,
    ranks: Sequence[int] | None = None,
    on_start: Callable[[list[int]], None] = ignore,
    on_output: Callable[[int, int, bytes], None] = ignore,
    on_event: Report = ignore,
) -> None:
    """Runs a command on the nodes, with the variables and PATH that run has. Raises if it fails on any of them.

    `on_output` takes a rank, a file descriptor and bytes with the secrets masked. Empty bytes end that rank's output.
    `on_event` is told of a relay that had to be gone round.
    """
    store, command = open_store(state), shlex.join(words)

    def run(node: Node) -> int:
        maskers, job = {1: node.masker(), 2: node.masker()}, fleet.state.job

        def sink(descriptor: int, data: bytes) -> None:
            if masked := maskers[descriptor].feed(data):
                on_output(node.rank, descriptor, masked)

        try:
            return node.stream(sink, commands.execute, command, job.step_id if job else "")
        except ConnectionFailed as problem:
            raise failure(problem.summary, f"Rank {node.rank}: the command was not repeated.", problem.advice) from None
        finally:
            for descriptor, masker in maskers.items():
                if rest := masker.finish():
                    on_output(node.rank, descriptor, rest)

    def run_to_end(node: Node) -> int:
        try:
            return run(node)
        finally:  # even after a failed login, or the later ranks' output would wait for ever
            on_output(node.rank, 1, b"")

    with connect.connected(store, store.require(name)) as fleet:
        fleet.report_to(on_event)
        nodes = connect.running_nodes(fleet, ranks)
        on_start([node.rank for node in nodes])
        codes = succeeded(on_each(nodes, run_to_end))
    if failed := [f"rank {node.rank} exited {code}" for node, code in zip(nodes, codes, strict=True) if code]:
        raise failure("Command failed", f"{', '.join(failed).capitalize()}.")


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
    with connect.temporary_config(open_store(state), name, rank) as (config, folder):
        command = [str(toolchain.require("ssh")), "-F", str(config)]
        command += ["-o", "ExitOnForwardFailure=yes", "-o", "LogLevel=ERROR"]
        for forward in forwards:
            parts = forward.split(":")
            command += ["-L", forward if len(parts) > 2 else f"{parts[0]}:localhost:{parts[-1]}"]
        if tty:
            command.append("-t")
        login = f'node=~/{folder}; . "$node/agent.sh"; login_shell "$0"'
        yield [*command, f"{name}-{rank}", shlex.join(["bash", "--norc", "-c", login, " ".join(words)])]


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
            yield write_config(fleet).read_text()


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
    with connect.temporary_config(open_store(state), name, rank) as (config, _):
        scp = [str(toolchain.require("scp")), "-S", str(toolchain.require("ssh")), "-F", str(config), "-r", "-p", "--"]
        if subprocess.run([*scp, *sides], check=False).returncode:
            raise failure("Cannot copy", "scp failed, for the reason above.", "Check both paths.")
