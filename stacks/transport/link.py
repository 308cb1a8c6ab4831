"""The protocols that both SSH clients implement: Fabric, and the user's own OpenSSH."""

from collections.abc import Callable, Iterable
from typing import Protocol

SILENCE_TIMEOUT = 60
POLL = 0.25
CHUNK = 1 << 18

Sink = Callable[[bytes], object]


class ConnectionFailed(Exception):
    """An SSH connection failed or dropped. `final` is set when a retry cannot help."""

    def __init__(self, summary: str, advice: str, *, final: bool = False) -> None:
        super().__init__(summary)
        self.summary, self.advice, self.final = summary, advice, final


def dropped() -> ConnectionFailed:
    return ConnectionFailed("SSH connection dropped", "Check that the node is up and not out of memory.")


class Session(Protocol):
    """One remote command."""

    @property
    def has_ended(self) -> bool: ...

    def exchange(
        self, chunks: Iterable[bytes], on_stdout: Sink, on_stderr: Sink, is_over: Callable[[], bool], *, last: bool
    ) -> None:
        """Sends input while it reads both outputs, so that neither side can block the other.

        `last` ends the input. Returns at the end of the output, or once `is_over`. Raises after too long a silence.
        """

    def close(self) -> None: ...


class Link(Protocol):
    @property
    def host_key(self) -> str | None: ...

    def start(self, command: str) -> Session: ...

    def close(self) -> None: ...
