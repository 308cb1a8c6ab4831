"""The frames that many calls exchange over one stream of bytes."""

from __future__ import annotations

import contextlib
import enum
import struct
import threading
import time
from collections import deque
from dataclasses import dataclass
from typing import Callable, Protocol

from .messages import message

_MAGIC = b"\x1e\xffmu"
_HEADER = struct.Struct("!4sBII")  # the magic, the kind, the call's number and the payload's size
_KEPT_NOISE = 4096
_BATCH = 1 << 16


class Kind(enum.IntEnum):
    # From the caller:
    CALL = 1  # an envelope, a newline, and requests that are carried out in turn
    CREDIT = 2  # so many more bytes of output may be sent
    CANCEL = 3
    PIECE = 4  # a piece's key, a newline and its bytes
    NO_PIECE = 5  # the key of a piece that cannot be read
    # From the agent:
    PING = 6
    OUTPUT = 7  # a file descriptor in one byte, and what was written to it
    WANT = 8  # a piece's key
    RESULT = 9  # of one request, with more to come
    DONE = 10  # the result of the last request
    FAILED = 11


@message
@dataclass(frozen=True)
class Envelope:
    """What a relay reads of a call."""

    route: list[str]  # the nodes that it has yet to pass, the last of which carries it out
    silence: int  # seconds without a byte, after which the link counts as dead
    patience: int = 300  # seconds without progress, after which the call counts as hung
    window: int = 1 << 18  # bytes of output that may be under way


@message
@dataclass(frozen=True)
class Failure:
    """Why a call ended without its result.

    `kind` is refused (by the function), dropped (a link broke), no_piece (the text is its key), or for a
    relay that cannot log in to the next node: silent, or unusable where something does answer.
    """

    kind: str
    text: str = ""


class Stream(Protocol):
    """Bytes in both directions. Both methods block, and raise OSError once it is broken."""

    def read(self) -> bytes:
        """Returns no bytes at the end."""

    def write(self, data: bytes) -> None: ...

    def close(self) -> None: ...


class Link:
    """Reads and writes frames, each in a thread of its own, so that neither side can block the other.

    Nothing is held back here: what may be queued is bounded by each call's window.
    """

    def __init__(
        self,
        stream: Stream,
        on_frame: Callable[[int, int, bytes], None],
        on_close: Callable[[], None],
        *,
        answers_slow_frames: bool = False,
    ) -> None:
        self._next_ping = 0.0 if answers_slow_frames else float("inf")
        self._stream, self._on_frame, self._on_close = stream, on_frame, on_close
        self._outbox: deque[bytes | Callable[[], bytes]] = deque()
        self._has_mail = threading.Condition()
        self.is_closed = False
        self.has_framed = False  # whether a frame has arrived
        self.received = 0  # bytes
        self.noise = b""  # the end of what a login's own scripts printed

    def start(self) -> None:
        threading.Thread(target=self._read, daemon=True).start()
        threading.Thread(target=self._write, daemon=True).start()

    @property
    def is_sending(self) -> bool:
        return bool(self._outbox)

    def send(self, kind: int, call: int, payload: bytes = b"") -> None:
        self._queue(frame(kind, call, payload))

    def send_later(self, make_frame: Callable[[], bytes]) -> None:
        """Queues a frame that is made only when its turn comes, so that large ones do not wait in memory."""
        self._queue(make_frame)

    def close(self) -> None:
        with self._has_mail:
            was_closed, self.is_closed = self.is_closed, True
            self._outbox.clear()
            self._has_mail.notify()
        if not was_closed:
            on_close = self._on_close
            # These lead back to the link's owner. In a cycle, the stream's descriptors would wait for the collector.
            self._on_frame, self._on_close = lambda kind, call, payload: None, lambda: None
            try:
                self._stream.close()
            finally:
                on_close()

    def _queue(self, item: bytes | Callable[[], bytes]) -> None:
        with self._has_mail:
            if not self.is_closed:
                self._outbox.append(item)
                self._has_mail.notify()

    def _write(self) -> None:
        try:
            with contextlib.suppress(OSError):
                while batch := self._next_batch():
                    self._stream.write(batch)
                    del batch  # or each idle link would hold on to its last piece
        except BaseException:
            self.close()
            raise
        # After a failed write the reader closes the link, once it has what the other side said last.

    def _next_batch(self) -> bytes:
        """Waits for frames, and joins the small ones. Returns no bytes once the link is closed."""
        parts: list[bytes] = []
        size = 0
        while size < _BATCH:
            with self._has_mail:
                while not (self._outbox or parts or self.is_closed):
                    self._has_mail.wait()
                if not self._outbox:
                    break
                item = self._outbox.popleft()
            parts.append(item if isinstance(item, bytes) else item())
            size += len(parts[-1])
        return b"".join(parts)

    def _read(self) -> None:
        try:
            with contextlib.suppress(OSError, EOFError):
                self._read_frames()
        finally:
            self.close()

    def _read_frames(self) -> None:
        data, at = b"", 0
        while not self.is_closed:
            start = data.find(_MAGIC, at)
            if start < 0 or len(data) - start < _HEADER.size:
                start = start if start >= 0 else max(at, len(data) - len(_MAGIC) + 1)
                self.noise = (self.noise + data[at:start])[-_KEPT_NOISE:]
                try:
                    data, at = data[start:] + self._receive(), 0
                except EOFError:
                    self.noise += data[start:]
                    raise
                continue
            _, kind, call, size = _HEADER.unpack_from(data, start)
            at = start + _HEADER.size + size
            parts = [data[start + _HEADER.size : at]]
            while at > len(data):
                at -= len(data)
                data = self._receive()
                parts.append(data[:at])
                self._ping_while_receiving()
            self.has_framed = True
            self._on_frame(kind, call, b"".join(parts))
            del parts

    def _ping_while_receiving(self) -> None:
        """Tells a slow link from a dead one, for a caller whose call has not arrived whole."""
        if (now := time.monotonic()) > self._next_ping:
            self._next_ping = now + 1
            self.send(Kind.PING, 0)

    def _receive(self) -> bytes:
        if not (data := self._stream.read()):
            raise EOFError
        self.received += len(data)
        return data


def frame(kind: int, call: int, *parts: bytes) -> bytes:
    return b"".join((_HEADER.pack(_MAGIC, kind, call, sum(map(len, parts))), *parts))
