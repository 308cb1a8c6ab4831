"""Starts and follows one detached script on one node."""

import io
import shlex
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from muster.engine.agent import bridge
from muster.engine.agent.messages import Request, request
from muster.engine.nodes.masking import LineSplitter
from muster.engine.nodes.node import Node
from muster.schemas.placeholders import with_values
from muster.stacks.transport.link import ConnectionFailed

TAIL_LINES = 20
_TAIL_BYTES = 16 << 10

OnLine = Callable[[str, bool], None]


@dataclass(frozen=True)
class StepStatus:
    """A step's status. `kind` is absent, running, exited, lost, cancelled (by muster) or stopped (by the gang)."""

    kind: str
    code: int | None = None
    time: float = float("inf")
    disk_was_full: bool = False

    @classmethod
    def parse(cls, text: bytes) -> "StepStatus":
        match text.decode(errors="replace").split():
            case ["exited", code, time, *flags]:
                return cls("exited", int(code), float(time), "full" in flags)
            case ["cancelled" | "stopped" as kind, time]:
                return cls(kind, None, float(time))
            case ["absent" | "running" as kind]:
                return cls(kind)
        return cls("lost")  # also what a power cut makes of a status file

    @property
    def ok(self) -> bool:
        return self.code == 0

    def __str__(self) -> str:
        return f"exited {self.code}" if self.kind == "exited" else self.kind


class Tail:
    """The last lines of a log."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=TAIL_LINES)

    def add(self, text: str, transient: bool) -> None:
        if not transient:
            self._lines.append(text[-_TAIL_BYTES:])

    def text(self, status: StepStatus) -> str:
        notes = ["muster: the node's disk was full, so this log may be cut short."] if status.disk_was_full else []
        return "\n".join([*self._lines, *notes][-TAIL_LINES:])[-_TAIL_BYTES:]


def item_script(items: Iterable[tuple[str, bool]]) -> str:
    """Returns a script that gives each command a login of its own. The flag runs one outside the container."""
    calls = (shlex.join(["run_item", "1" if outside else "", item]) for item, outside in items)
    return "#muster-items\n" + " &&\n".join(calls)


def launch(
    node: Node, step: str, script: str, environment: str, secrets: Iterable[str], then: Sequence[Request] = ()
) -> None:
    """Starts a step, unless it was ever launched or stopped on this node."""
    values = list(secrets)
    unknown = [value for value in values if value and value.encode(errors="surrogateescape") not in node.facts.secrets]
    node.hide(values)
    script = with_values(script, values)
    words = ["launch", step, script, environment, "", str(node.upload_timeout), *unknown]
    node.call_in_turn([request(bridge.stream, words, None), *then])


def follow(node: Node, step: str, on_line: OnLine, *, wait: bool = True, recent_only: bool = False) -> StepStatus:
    """Passes on the log, with no byte lost or doubled by a dropped connection."""
    offset = max(0, int(node.call_bash("log_size", step)) - _TAIL_BYTES) if recent_only else 0
    mid_line, heartbeats = offset > 0, 0
    mode = "wait" if wait else ""
    lines = LineSplitter(node.masker(), on_line)

    def on_bytes(chunk: bytes) -> None:
        nonlocal offset, mid_line
        offset += len(chunk)
        if mid_line:  # it may begin in the middle of a secret, which no mask would match
            cut = min((at for at in (chunk.find(b"\n"), chunk.find(b"\r")) if at >= 0), default=len(chunk))
            chunk, mid_line = chunk[cut + 1 :], cut == len(chunk)
        lines.feed(chunk)

    def read_more() -> StepStatus:
        stderr = io.BytesIO()

        def on_stderr(data: bytes) -> None:
            nonlocal heartbeats
            stderr.write(data)
            if not data:  # all that is left of a heartbeat's NUL
                heartbeats += 1

        if node.stream_bash("follow", step, str(offset), mode, on_stdout=on_bytes, on_stderr=on_stderr):
            raise ConnectionFailed("Cannot read the log", stderr.getvalue().decode(errors="replace"))
        return StepStatus.parse(stderr.getvalue().strip().rpartition(b"\n")[2])

    status = node.persist(read_more, progress=lambda: offset + heartbeats)
    lines.finish()
    return status


def inspect(node: Node, step: str) -> tuple[StepStatus, str]:
    """Returns the step's status, and the last lines of its log."""
    tail = Tail()
    status = follow(node, step, tail.add, wait=False, recent_only=True)
    return status, tail.text(status)
