"""A deadline for each of Paramiko's waits."""

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Iterator


class TimedSocket(socket.socket):
    """A socket that fails once a wait on it is overdue, which ends the transport and wakes every waiting thread.

    Paramiko sets no limit on a key exchange, on the answer to `exec_command` or on a write, but does call
    `recv` and `send` again ten times a second.
    """

    def __init__(self, connected: socket.socket, limit: float) -> None:
        super().__init__(fileno=connected.detach())
        self.limit, self.timed_out = limit, False
        self._deadlines: dict[int, float] = {}

    @contextlib.contextmanager
    def waiting(self, seconds: float | None = None) -> Iterator[None]:
        self._deadlines[threading.get_ident()] = time.monotonic() + (seconds or self.limit)
        try:
            yield
        finally:
            del self._deadlines[threading.get_ident()]

    def recv(self, size: int, flags: int = 0, /) -> bytes:
        try:
            return super().recv(size, flags)
        except TimeoutError:
            self._check_deadlines()
            raise

    def send(self, data: bytes, flags: int = 0, /) -> int:  # type: ignore[override]
        try:
            return super().send(data, flags)
        except TimeoutError:
            self._check_deadlines()
            raise

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        if self.timed_out or any(deadline < now for deadline in list(self._deadlines.values())):
            self.timed_out = True
            raise OSError(errno.ECONNABORTED, "The node does not respond")  # Paramiko would retry a TimeoutError
