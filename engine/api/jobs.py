"""logs, exec, cancel, ssh, ssh-config and cp, which log in to a cluster's nodes."""

import contextlib
import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence

from muster.engine.agent import commands
from muster.engine.api.targets import PathLike, open_store
from muster.engine.events import Output, Report, ignore
from muster.engine.jobs import connect
from muster.engine.jobs.cancel import Cancelled
from muster.engine.jobs.cancel import cancel as cancel_job
from muster.engine.nodes import node_scripts
from muster.engine.nodes.fleet import succeeded
from muster.engine.nodes.node import Node
from muster.engine.nodes.openssh import write_config
from muster.engine.nodes.tasks import on_each
from muster.schemas.diagnostics import failure, note
from muster.stacks import toolchain
from muster.stacks.transport.link import ConnectionFailed


def logs(
    name: str,
    *,
    state: PathLike | None = None,
    ranks: Sequence[int] | None = None,
    follow: bool = False,
    setup: bool = False,
    on_event: Report = ignore,
) -> None:
    """Passes each line of the last job's logs to `on_event`. With `follow`, it returns when the job ends."""
    store = open_store(state)
    with connect.connected(store, store.require(name)) as fleet:
        fleet.report_to(on_event)
        job, tails = fleet.state.job, store.log_tails(fleet.state)

        def step_of(node: Node) -> str | None:
            host = node.member.host
            if setup:
                has_failed_early = host.initialize and host.initialize.status != "succeeded"
                record = host.initialize if has_failed_early else host.setup or host.initialize
                return record.id if record else None
            if host.start:
                return host.start.id
            return job.step_id if job and node.member.id in job.members else None

        def show(node: Node) -> None:
            def on_line(text: str, transient: bool = False) -> None:
                on_event(Output(name, node.rank, text, transient))

            if (step := step_of(node)) and node.member.running:
                node_scripts.follow(node, step, on_line, wait=follow)
            elif step:
                on_event(note("Node is not running", f"Rank {node.rank}: only what the store kept is shown."))
                for line in tails[node.rank].splitlines() if node.rank < len(tails) and not setup else ():
                    on_line(line)

        nodes = fleet.select(ranks)
        if not any(map(step_of, nodes)):
            raise failure("No logs", f"No {'setup' if setup else 'run'} has started there.", "Run `muster apply`.")
        if follow:
            succeeded(on_each(nodes, show))
            return
        succeeded(on_each([node for node in nodes if node.member.running], Node.connect))
        for node in nodes:
            show(node)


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


def cancel(name: str, *, state: PathLike | None = None) -> Cancelled:
    """Ends the job or a setup, with every process that it started. The machines keep running."""
    return cancel_job(open_store(state), name)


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
