"""The serving end of a link: one login's calls."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING, Callable

from . import context, ticker
from .messages import decode
from .own_calls import OwnCall
from .supply import Supply
from .wire import Envelope, Kind, Link, Stream

if TYPE_CHECKING:
    from .relayed_calls import RelayedCall

_PINGS_IN_A_SILENCE = 4


class Session:
    """Never gives up on its caller, who may only be suspended. sshd ends the stream when the caller has gone."""

    def __init__(self, stream: Stream, environment: dict[str, str], on_close: Callable[[], None]) -> None:
        self.environment, self._on_close = environment, on_close
        self.began = time.time()
        self.link = Link(stream, self._on_frame, self._close, answers_slow_frames=True)
        self.supply = Supply(self.link)
        self._calls: dict[int, OwnCall | RelayedCall] = {}
        self._since_ping = 0

    def start(self) -> None:
        self.link.send(Kind.PING, 0)
        self.link.start()

    def end(self, number: int, kind: int, payload: bytes) -> None:
        """Sends a call's last frame."""
        if self._forget(number):
            self.link.send(kind, number, payload)

    def _forget(self, number: int) -> OwnCall | RelayedCall | None:
        call = self._calls.pop(number, None)
        self.supply.forget(number)
        return call

    def _on_frame(self, kind: int, number: int, payload: bytes) -> None:
        if kind == Kind.CALL:
            self._open(number, payload)
        elif kind in (Kind.PIECE, Kind.NO_PIECE):
            self.supply.on_frame(kind, payload)
        elif kind == Kind.CREDIT and (call := self._calls.get(number)):
            call.on_credit(payload)
        elif kind == Kind.CANCEL and (call := self._forget(number)):
            call.abandon()

    def _open(self, number: int, payload: bytes) -> None:
        head, _, requests = payload.partition(b"\n")
        envelope: Envelope = decode(head)
        call: OwnCall | RelayedCall
        if envelope.route and not context.IS_VISITOR:
            from .relayed_calls import RelayedCall

            call = RelayedCall(self, number, envelope, requests)
        else:
            call = OwnCall(self, number, envelope, requests)
        self._calls[number] = call
        ticker.watch(self._tick)
        call.start()

    def _tick(self) -> bool:
        calls = list(self._calls.values())
        for call in calls:
            call.tick()
        self._since_ping += 1
        silence = min((call.envelope.silence for call in calls), default=0)
        if calls and self._since_ping >= silence // _PINGS_IN_A_SILENCE and not self.link.is_sending:
            self._since_ping = 0
            self.link.send(Kind.PING, 0)
        return bool(calls)

    def _close(self) -> None:
        for number in list(self._calls):
            with contextlib.suppress(KeyError):
                self._calls.pop(number).abandon()
        self._on_close()
