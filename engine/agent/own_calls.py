"""Carries out a call on this node, in a thread of its own."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Callable

from . import context, duties
from .messages import decode, encode, explain, find_function
from .wire import Envelope, Failure, Kind

if TYPE_CHECKING:
    from .session import Session

_OUTPUT_FRAME = 1 << 15  # small, since a link that keeps dropping delivers only whole frames


class _NoPiece(Exception):
    pass


class OwnCall(context.Call):
    def __init__(self, session: Session, number: int, envelope: Envelope, requests: bytes) -> None:
        super().__init__(session.environment)
        self.session, self._number, self.envelope, self._requests = session, number, envelope, requests
        if envelope.route:  # which only a visitor does not pass on
            self.node = context.NODE.parent / envelope.route[-1]
        self._credit = envelope.window
        self._changed = threading.Condition()
        self._pieces: deque[list[Callable[[], bytes] | None]] = deque()  # each is empty until it has arrived
        self._keys: deque[str] = deque()
        self._function = ""
        self._cpu_clock: int | None = None
        self._cpu_time, self._stuck_for = 0.0, 0

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def on_credit(self, payload: bytes) -> None:
        with self._changed:
            self._credit += int(payload)
            self._changed.notify()

    def abandon(self) -> None:
        with self._changed:
            self.is_abandoned = True
            self._changed.notify()
        context.announce_change()

    def tick(self) -> None:
        """Fails the call once it has been stuck for too long, as in a file system whose server has gone."""
        if self.is_work:
            context.note_work()
        before = self._cpu_time
        if self._cpu_clock is not None:
            with contextlib.suppress(OSError):  # the thread has just ended
                self._cpu_time = time.clock_gettime(self._cpu_clock)
        self._stuck_for = 0 if self.waits or self._cpu_time != before else self._stuck_for + 1
        if self._stuck_for > self.envelope.patience:
            self.abandon()
            text = (
                f"{self._function} has made no progress for {self.envelope.patience} seconds. A disk, a mount or a "
                "daemon may hang there. If it is only slow, raise MUSTER_CALL_TIMEOUT."
            )
            self.session.end(self._number, Kind.FAILED, encode(Failure("refused", text)))

    def send(self, data: bytes, descriptor: int) -> None:
        for at in range(0, len(data) or 1, _OUTPUT_FRAME):
            part = data[at : at + _OUTPUT_FRAME]
            self._await(lambda: self._credit > 0)
            with self._changed:
                self._credit -= len(part)
            self.session.link.send(Kind.OUTPUT, self._number, bytes([descriptor]) + part)

    def want(self, key: str, keep: bool) -> None:
        slot: list[Callable[[], bytes] | None] = []
        self._pieces.append(slot)
        self._keys.append(key)
        self.session.supply.want(self._number, key, keep, functools.partial(self._deliver, slot))

    def take(self) -> bytes:
        slot, key = self._pieces.popleft(), self._keys.popleft()
        self._await(lambda: bool(slot))
        if not (read := slot[0]):
            raise _NoPiece(key)
        return read()

    def _deliver(self, slot: list[Callable[[], bytes] | None], read: Callable[[], bytes] | None) -> None:
        with self._changed:
            slot.append(read)
            self._changed.notify()

    def _await(self, holds: Callable[[], bool]) -> None:
        with context.waiting(), self._changed:
            self._changed.wait_for(lambda: self.is_abandoned or holds())
        context.require_caller()

    def _run(self) -> None:
        context.enter(self)
        self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        with duties.needed():  # even after its caller has gone
            try:
                kind, payload = Kind.DONE, self._carry_out()
            except Exception as problem:
                kind, payload = Kind.FAILED, encode(self._failure_of(problem))
            self.session.end(self._number, kind, payload)

    def _carry_out(self) -> bytes:
        """Sends each request's result but the last, which it returns."""
        result = b""
        for request in decode(self._requests):
            if result:
                self.session.link.send(Kind.RESULT, self._number, result)
            self._function = request.function
            result = encode(find_function(request.function)(*request.arguments, **request.keywords))
        return result

    def _failure_of(self, problem: Exception) -> Failure:
        if isinstance(problem, context.Abandoned):
            return Failure("dropped")
        if isinstance(problem, _NoPiece):
            return Failure("no_piece", str(problem))
        return Failure("refused", explain(problem))
