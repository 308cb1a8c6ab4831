"""exec, ssh, ssh-config and cp, which log in to a cluster's nodes."""

import contextlib
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence

from muster.engine.agent import commands
from muster.engine.api.copying import copy
from muster.engine.api.ssh_entries import ssh_config
from muster.engine.api.stale_files import noting_stale_files
from muster.engine.api.targets import PathLike, open_cluster
from muster.engine.events import Report, ignore
from muster.engine.jobs import connect
from muster.engine.nodes.fleet import succeeded
from muster.engine.nodes.node import Node
from muster.engine.nodes.tasks import on_each
from muster.schemas.diagnostics import failure
from muster.stacks import toolchain
from muster.stacks.transport.link import ConnectionFailed

__all__ = ["copy", "execute", "ssh_command", "ssh_config"]


def execute(
    name: PathLike,
    *words: str,
    state: PathLike | None = None,
    ranks: Sequence[int] | None = None,
    on_start: Callable[[list[int]], None] = ignore,
    on_output: Callable[[int, int, bytes], None] = ignore,
    on_event: Report = ignore,
) -> None:
    """Runs a command on the nodes, with the variables and PATH that run has. Raises if it fails on any of them.

    `on_output` takes a rank, a file descriptor and bytes with the secrets masked. Empty bytes end that rank's output.
    `on_event` is told, from any thread, of a relay that had to be gone round and of files that are out of date.
    """
    store, name = open_cluster(name, state)
    stored, command = store.require(name), shlex.join(words)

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

    with noting_stale_files(store, stored, ranks, on_event), connect.connected(store, stored) as fleet:
        fleet.report_to(on_event)
        nodes = connect.running_nodes(fleet, ranks)
        on_start([node.rank for node in nodes])
        codes = succeeded(on_each(nodes, run_to_end))
    if failed := [f"rank {node.rank} exited {code}" for node, code in zip(nodes, codes, strict=True) if code]:
        raise failure("Command failed", f"{', '.join(failed).capitalize()}.", _shell_advice(name, words, codes))


def _shell_advice(name: str, words: Sequence[str], codes: Sequence[int]) -> str:
    """Names `sh -c` for a command that seems to have been meant for a shell."""
    is_one_line = bool({126, 127} & {*codes}) and re.search(r"[\s|&;<>$*=]", words[0] if words else "")
    if not (is_one_line or {"|", "||", "&&", ">", ">>", "<", "2>&1"} & {*words}):
        return ""
    return f"exec uses no shell. Write it like: muster exec {name} -- sh -c {shlex.quote(' '.join(words))}"


@contextlib.contextmanager
def ssh_command(
    name: PathLike,
    *words: str,
    state: PathLike | None = None,
    rank: int = 0,
    forwards: Iterable[str] = (),
    tty: bool = False,
) -> Iterator[list[str]]:
    """Yields the `ssh` command line that logs in to a node, or runs `words` there. It works until the block ends."""
    store, name = open_cluster(name, state)
    with connect.temporary_config(store, name, [rank]) as (config, (node,)):
        command = [str(toolchain.require("ssh")), "-F", str(config)]
        command += ["-o", "ExitOnForwardFailure=yes", "-o", "LogLevel=ERROR"]
        for forward in forwards:
            parts = forward.split(":")
            command += ["-L", forward if len(parts) > 2 else f"{parts[0]}:localhost:{parts[-1]}"]
        if tty:
            command.append("-t")
        login = f'node=~/{node.folder}; . "$node/agent.sh"; login_shell "$0"'
        yield [*command, f"{name}-{rank}", shlex.join(["bash", "--norc", "-c", login, " ".join(words)])]
