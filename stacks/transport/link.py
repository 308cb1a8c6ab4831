"""The protocols that both SSH clients implement: Fabric, and the user's own OpenSSH."""

import socket
from typing import Protocol

SILENCE_TIMEOUT = 60
CHUNK = 1 << 18


class ConnectionFailed(Exception):
    """An SSH connection failed or dropped. `final` is set when a retry cannot help."""

    def __init__(self, summary: str, advice: str, *, final: bool = False) -> None:
        super().__init__(summary)
        self.summary, self.advice, self.final = summary, advice, final


def dropped() -> ConnectionFailed:
    return ConnectionFailed("SSH connection dropped", "Check that the node is up and not out of memory.")


class Session(Protocol):
    """One remote command. `read` and `write` block, each in its own thread, and raise OSError once it is broken."""

    def read(self) -> bytes:
        """Returns some of the output, or no bytes at its end."""

    def write(self, data: bytes) -> None: ...

    def close(self) -> None:
        """Wakes both. While either is waiting, it may take the connection with it."""

    def complaint(self, printed: bytes) -> bytes:
        """Returns what it `printed` with its errors, if it ended by itself, and nothing if the connection broke."""


class Tunnel(Protocol):
    """A way to a host's sshd, in place of a TCP connection."""

    @property
    def socket(self) -> socket.socket: ...

    def close(self) -> str:
        """Closes it, and returns its last complaint, if it had one. It may be called more than once."""


class Link(Protocol):
    @property
    def host_key(self) -> str | None: ...

    def start(self, command: str) -> Session: ...

    def close(self) -> None: ...
