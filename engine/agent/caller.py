"""The calling end of a link: the client's, or that of an agent which has logged in to another."""

from __future__ import annotations

import itertools
import threading
import time
from typing import Callable

from . import ticker
from .messages import encode
from .wire import Envelope, Failure, Kind, Link, Stream

OnFrame = Callable[[int, bytes], None]
"""Takes each frame of one call, in the link's own thread. It must not block. The last is DONE or FAILED."""


class Caller:
    """Opens calls, and fails them when the link breaks or falls silent."""

    def __init__(self, stream: Stream) -> None:
        self.link = Link(stream, self._on_frame, self._on_close)
        self.last_used = time.monotonic()
        self._numbers = itertools.count(1)
        self._calls: dict[int, OnFrame] = {}
        self._limits: dict[int, int] = {}  # the tick at which each call is given up, unless something arrives
        self._silences: dict[int, int] = {}
        self._ticks = self._received = 0
        self._lock = threading.Lock()
        self.link.start()

    @property
    def is_busy(self) -> bool:
        return bool(self._calls)

    def reserve(self) -> int:
        """Returns the number for a new call."""
        return next(self._numbers)

    def open(self, number: int, envelope: Envelope, requests: bytes, on_frame: OnFrame) -> None:
        with self._lock:
            self._calls[number], self._silences[number] = on_frame, envelope.silence
            self._limits[number] = self._ticks + envelope.silence
        self.link.send(Kind.CALL, number, b"%s\n%s" % (encode(envelope), requests))
        ticker.watch(self._tick)
        if self.link.is_closed:
            self._fail(number)

    def cancel(self, number: int) -> None:
        if self._forget(number):
            self.link.send(Kind.CANCEL, number)

    def _forget(self, number: int) -> OnFrame | None:
        with self._lock:
            self.last_used = time.monotonic()
            self._limits.pop(number, None)
            self._silences.pop(number, None)
            return self._calls.pop(number, None)

    def _fail(self, number: int) -> None:
        if on_frame := self._forget(number):
            on_frame(Kind.FAILED, encode(Failure("dropped")))

    def _on_frame(self, kind: int, number: int, payload: bytes) -> None:
        if on_frame := self._forget(number) if kind in (Kind.DONE, Kind.FAILED) else self._calls.get(number):
            on_frame(kind, payload)

    def _on_close(self) -> None:
        for number in list(self._calls):
            self._fail(number)

    def _tick(self) -> bool:
        with self._lock:
            self._ticks += 1
            if self._received != self.link.received:
                self._received = self.link.received
                self._limits = {number: self._ticks + silence for number, silence in self._silences.items()}
            overdue = [number for number, limit in self._limits.items() if limit < self._ticks]
            is_dead = bool(overdue) and len(overdue) == len(self._calls)
        if is_dead:
            self.link.close()
        for number in overdue:  # while a more patient call goes on waiting
            self.link.send(Kind.CANCEL, number)
            self._fail(number)
        return self.is_busy
