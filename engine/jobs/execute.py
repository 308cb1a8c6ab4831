"""Runs one command on some nodes, with its secrets masked."""

import shlex
from collections.abc import Callable, Sequence
from functools import partial

from muster.engine.nodes.fleet import Fleet, in_parallel, succeeded
from muster.engine.nodes.node import Node
from muster.schemas.diagnostics import failure
from muster.stacks.transport.link import ConnectionFailed

OnBytes = Callable[[int, int, bytes], None]
"""Takes a rank, a file descriptor (1 or 2) and masked bytes. Empty bytes end that rank's output."""


def run_on_nodes(fleet: Fleet, nodes: list[Node], words: Sequence[str], on_bytes: OnBytes) -> list[int]:
    """Runs the words once on each node, as `run` would be run, and returns the exit statuses."""
    job = fleet.state.job

    def run(node: Node) -> int:
        maskers = {1: node.masker(), 2: node.masker()}

        def sink(descriptor: int, data: bytes) -> None:
            if masked := maskers[descriptor].feed(data):
                on_bytes(node.rank, descriptor, masked)

        try:
            environment = f". ~/{node.folder}/steps/{job.step_id}/env 2>/dev/null" if job else ""
            command = shlex.join(words)
            return node.stream("execute", command, environment, on_stdout=partial(sink, 1), on_stderr=partial(sink, 2))
        except ConnectionFailed as problem:
            raise failure(problem.summary, f"Rank {node.rank}: the command was not repeated.", problem.advice) from None
        finally:
            for descriptor, masker in maskers.items():
                if rest := masker.finish():
                    on_bytes(node.rank, descriptor, rest)

    def run_to_end(node: Node) -> int:
        try:
            return run(node)
        finally:
            on_bytes(node.rank, 1, b"")

    return succeeded(in_parallel(nodes, run_to_end))
