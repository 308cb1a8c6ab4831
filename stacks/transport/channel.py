"""A session on one of Paramiko's channels, with a deadline for each wait."""

import contextlib
import errno
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import paramiko

from muster.stacks.transport.link import POLL, Sink, dropped

T = TypeVar("T")
_BROKEN = (OSError, EOFError, paramiko.SSHException)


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
        self._last_activity = time.monotonic()
        self._has_output = threading.Event()
        channel.in_buffer.set_event(self._has_output)
        channel.in_stderr_buffer.set_event(self._has_output)
        channel.settimeout(POLL)
        self._attempt(channel.exec_command, command)

    @property
    def has_ended(self) -> bool:
        return self._channel.exit_status_ready()

    def exchange(
        self, chunks: Iterable[bytes], on_stdout: Sink, on_stderr: Sink, is_over: Callable[[], bool], *, last: bool
    ) -> None:
        channel, self._last_activity = self._channel, time.monotonic()
        for data in chunks:
            while data and not self.has_ended:
                data = data[self._attempt(channel.send, data) or 0 :]
                self._read_output(on_stdout, on_stderr)
            if self.has_ended:
                break
        if last:
            self._attempt(channel.shutdown_write)
        while not is_over():
            self._has_output.clear()
            was_complete, was_closed = channel.eof_received, channel.closed
            if self._read_output(on_stdout, on_stderr):
                continue
            if was_complete:
                return
            if was_closed or (not self._has_output.wait(POLL) and self._is_silent()):
                raise dropped()

    def close(self) -> None:
        with contextlib.suppress(*_BROKEN), self._socket.waiting():
            self._channel.close()

    def _is_silent(self) -> bool:
        return time.monotonic() - self._last_activity > self._socket.limit and not self._channel.recv_stderr_ready()

    def _attempt(self, action: Callable[..., T], *arguments: object) -> T | None:
        """Calls `action`, and returns None if it only timed out. Raises if the connection has dropped."""
        try:
            with self._socket.waiting():
                result = action(*arguments)
        except TimeoutError:
            if self._is_silent():
                raise dropped() from None
            return None
        except _BROKEN:
            # A `recv` that fails to open the window has taken its data with it, so nothing after it may be read.
            if not self.has_ended or action in (self._channel.recv, self._channel.recv_stderr):
                raise dropped() from None
            return None
        self._last_activity = time.monotonic()
        return result

    def _read_output(self, on_stdout: Sink, on_stderr: Sink) -> bool:
        """Passes on the output that has arrived, and returns whether there was any."""
        channel, has_read = self._channel, False
        for buffer, receive, sink in (
            (channel.in_stderr_buffer, channel.recv_stderr, on_stderr),
            (channel.in_buffer, channel.recv, on_stdout),
        ):
            if (waiting := len(buffer)) and (chunk := self._attempt(receive, waiting)):
                sink(chunk)
                self._last_activity, has_read = time.monotonic(), True
        return has_read
