"""A command on one of Paramiko's channels, and the socket that gives each of its waits a deadline."""

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Iterator

import paramiko

from muster.stacks.transport.eager_channel import request_command
from muster.stacks.transport.link import CHUNK

_PACKET = 1 << 15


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


class ChannelSession:
    def __init__(self, socket: TimedSocket, channel: paramiko.Channel, command: str) -> None:
        self._socket, self._channel = socket, channel
        self._blocked: list[None] = []  # an item for each thread that is inside `read` or `write`
        with _as_os_errors():
            request_command(channel, command)

    def read(self) -> bytes:
        with self._blocking():
            return self._channel.recv(4 * CHUNK)

    def write(self, data: bytes) -> None:
        at = 0
        with self._blocking():
            while at < len(data):  # `sendall` would copy the rest for each packet
                if not (sent := self._channel.send(data[at : at + _PACKET])):
                    raise BrokenPipeError
                at += sent

    def close(self) -> None:
        with contextlib.suppress(OSError), _as_os_errors():
            if self._channel.eof_received or not self._blocked:
                with self._socket.waiting():
                    self._channel.close()
            else:  # the connection may have stalled, and then nothing more can be sent
                self._socket.shutdown(socket.SHUT_RDWR)

    @contextlib.contextmanager
    def _blocking(self) -> Iterator[None]:
        self._blocked.append(None)
        try:
            with _as_os_errors():
                yield
        finally:
            self._blocked.pop()

    def complaint(self, printed: bytes) -> bytes:
        if not self._channel.eof_received:
            return b""
        return printed + self._channel.in_stderr_buffer.empty() or b"nothing"


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except (EOFError, paramiko.SSHException):
        raise BrokenPipeError from None
