"""Starts and follows one detached script on one node."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence

from muster.engine.agent import logs, supervisor
from muster.engine.agent.messages import Request, request
from muster.engine.agent.steps import Status
from muster.engine.agent.supervisor import Command, Work
from muster.engine.nodes.masking import LineSplitter
from muster.engine.nodes.node import Node
from muster.engine.nodes.sources import Source
from muster.engine.state.kept_logs import KEPT_BYTES, KeptLog, text_of
from muster.schemas.diagnostics import MusterError, failure
from muster.schemas.placeholders import with_values

TAIL_LINES = 20
_TAIL_BYTES = 16 << 10
_LARGE_WORK = 4 << 10  # characters from which a script crosses the wide network once for all nodes

OnLine = Callable[[str, bool], None]


def new_tail(*, is_long: bool) -> KeptLog:
    return KeptLog() if is_long else KeptLog(TAIL_LINES, _TAIL_BYTES)


def finished(tail: KeptLog, status: Status) -> str:
    if status.disk_was_full:
        tail.add("muster: the node's disk was full, so this log may be cut short.")
    return tail.stored()


def filled(script: str | Sequence[Command], secrets: Collection[str]) -> list[Command]:
    """Returns a script's commands, with credentials in place of their placeholders."""
    commands = [Command(script)] if isinstance(script, str) else script
    return [Command(with_values(each.script, secrets), each.on_host) for each in commands]


def launch(
    node: Node,
    step: str,
    script: str | Sequence[Command],
    environment: str,
    secrets: Iterable[str],
    then: Sequence[Request] = (),
    *,
    is_followed: bool = False,
    after_jobs_on: str = "",
    record_command: str = "",
) -> None:
    """Starts a step, unless it was ever launched or stopped on this node.

    With `is_followed`, a `follow` of the whole log goes out in the same round trip. It should be the node's next call.
    """
    values = list(secrets)
    unknown = [value for value in values if value and os.fsencode(value) not in node.facts.secrets]
    node.hide(values)
    work = Work(filled(script, values), environment, after_jobs_on, record_command)
    is_large = len(environment) + sum(len(each.script) for each in work.commands) >= _LARGE_WORK
    sent = node.offer(Source.of_value(work)) if is_large else work
    if is_followed:
        node.expect(request(logs.follow, step, 0, True))
    node.call_in_turn([request(supervisor.launch, step, sent, unknown, node.upload_timeout), *then])


def follow(
    node: Node,
    step: str,
    on_line: OnLine,
    *,
    wait: bool = True,
    recent_only: bool = False,
    start: int = 0,
    on_time: Callable[[int], None] | None = None,
) -> Status:
    """Passes on the log, with no byte lost or doubled by a dropped connection.

    A negative `start` counts from the end. `on_time` is told when the next lines were written.
    """
    offset, mid_line, frames = -_TAIL_BYTES if recent_only else start, False, 0
    lines = LineSplitter(node.masker(), on_line)

    def on_output(descriptor: int, chunk: bytes) -> None:
        nonlocal offset, mid_line, frames
        if descriptor == logs.TIME:
            if on_time:
                on_time(int(chunk))
            return
        if descriptor == logs.POSITION:
            offset = int(chunk)
            mid_line = offset > 0
            return
        frames += 1  # an empty one too, which tells a silent job from a link that keeps dropping
        offset += len(chunk)
        if mid_line:  # it may begin in the middle of a secret, which no mask would match
            cut = min((at for at in (chunk.find(b"\n"), chunk.find(b"\r")) if at >= 0), default=len(chunk))
            chunk, mid_line = chunk[cut + 1 :], cut == len(chunk)
        if chunk:
            lines.feed(chunk)

    status = node.persist(lambda: node.stream(on_output, logs.follow, step, offset, wait), progress=lambda: frames)
    lines.finish()
    return status


def inspect(node: Node, step: str) -> tuple[Status, str]:
    """Returns the step's status, and the last lines of its log."""
    status, stored = _read_end(node, step, is_long=False)
    return status, text_of(stored)


def failure_of(node: Node, cluster: str, step: str) -> MusterError:
    """Returns the error of a script that comes before the job, with the end of its log."""
    name, (status, tail) = step.partition("-")[0], inspect(node, step)
    detail = f"Rank {node.rank}: {name} {status}."
    if node.member.machine.shape.shares_home:
        detail += " The nodes share a home that outlasts them, so it must pass where it has run before."
    detail += f" Its last lines:\n{tail}" if tail else ""
    fix = f"See all of it: muster logs {cluster}{'' if name == 'start' else ' --setup'} --rank {node.rank}"
    return failure(f"{name.capitalize()} failed", detail, fix)


def read_to_keep(node: Node, step: str, rank: int) -> tuple[Status, str]:
    """Returns a rank's status, and what the store keeps of its log: much of rank 0's, and of one that has failed."""
    status, stored = _read_end(node, step, is_long=rank == 0)
    return _read_end(node, step, is_long=True) if rank and status.code else (status, stored)


def _read_end(node: Node, step: str, *, is_long: bool) -> tuple[Status, str]:
    tail, size = new_tail(is_long=is_long), KEPT_BYTES if is_long else _TAIL_BYTES
    status = follow(node, step, tail.add, wait=False, start=-size, on_time=tail.set_time)
    return status, finished(tail, status)
