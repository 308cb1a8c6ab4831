"""Passes a call on to the next node of its route, and that node's answers back."""

from __future__ import annotations

import functools
import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Callable

from . import context, peers
from .caller import Caller
from .messages import encode, explain
from .wire import Envelope, Failure, Kind, frame

if TYPE_CHECKING:
    from .session import Session


class RelayedCall:
    """Has no thread of its own once the link to the next node is open. Credit passes through, from end to end."""

    def __init__(self, session: Session, number: int, envelope: Envelope, requests: bytes) -> None:
        self._session, self._number, self.envelope, self._requests = session, number, envelope, requests
        self._caller: Caller | None = None
        self._onward = 0  # its number on the next link
        self._is_abandoned = False

    def start(self) -> None:
        if caller := peers.open_link_to(self.envelope.route[0]):
            self._pass_on(caller)
        else:
            threading.Thread(target=self._log_in, daemon=True).start()

    def on_credit(self, payload: bytes) -> None:
        if self._caller:
            self._caller.link.send(Kind.CREDIT, self._onward, payload)

    def abandon(self) -> None:
        self._is_abandoned = True
        if self._caller:
            self._caller.cancel(self._onward)
        self._session.supply.forget(self._number)

    def tick(self) -> None:
        """Does nothing, since the node that carries the call out watches over it."""

    def _log_in(self) -> None:
        context.enter(context.Call(self._session.environment))
        try:
            self._pass_on(peers.link_to(self.envelope.route[0], self.envelope.silence))
        except peers.NoAnswer as problem:
            self._session.end(self._number, Kind.FAILED, encode(problem.failure))
        except Exception as problem:  # or the caller would wait for good, on a link that is well
            self._session.end(self._number, Kind.FAILED, encode(Failure("unusable", explain(problem))))

    def _pass_on(self, caller: Caller) -> None:
        if self._is_abandoned:
            return
        self._onward, self._caller = caller.reserve(), caller
        requests, self._requests = self._requests, b""
        caller.open(self._onward, replace(self.envelope, route=self.envelope.route[1:]), requests, self._on_frame)
        if self._is_abandoned:
            caller.cancel(self._onward)

    def _on_frame(self, kind: int, payload: bytes) -> None:
        if kind == Kind.WANT:
            self._session.supply.want(self._number, payload.decode(), True, functools.partial(self._deliver, payload))
            if self._is_abandoned:  # meanwhile; no answer will come, and other calls would wait behind this one
                self._session.supply.forget(self._number)
        elif kind in (Kind.DONE, Kind.FAILED):
            self._is_abandoned = True
            self._session.end(self._number, kind, payload)
        else:
            self._session.link.send(kind, self._number, payload)

    def _deliver(self, key: bytes, read: Callable[[], bytes] | None) -> None:
        assert self._caller
        if read:
            self._caller.link.send_later(lambda: frame(Kind.PIECE, self._onward, key, b"\n", read()))
        else:
            self._caller.link.send(Kind.NO_PIECE, self._onward, key)
