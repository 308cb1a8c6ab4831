"""Gets the pieces that one link's calls want: from the spool, or by asking the caller once for all of them."""

from __future__ import annotations

import threading
from typing import Callable, NamedTuple, Optional

from .spool import spool
from .wire import Kind, Link

Deliver = Callable[[Optional[Callable[[], bytes]]], None]
"""Takes what reads a piece, or None if the client cannot."""


class _Want(NamedTuple):
    call: int
    keep: bool
    deliver: Deliver


class Supply:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._wants: dict[str, list[_Want]] = {}  # the caller has been asked in the name of the first
        self._lock = threading.Lock()

    def want(self, call: int, key: str, keep: bool, deliver: Deliver) -> None:
        with self._lock:
            if not (found := spool.find(key)):
                wants = self._wants.setdefault(key, [])
                wants.append(_Want(call, keep, deliver))
                if len(wants) == 1:
                    self._link.send(Kind.WANT, call, key.encode())
                return
        deliver(found)

    def on_frame(self, kind: int, payload: bytes) -> None:
        """Takes a PIECE or a NO_PIECE. A piece that nobody has asked for was sent ahead of its call."""
        name, _, data = payload.partition(b"\n")
        key = name.decode()
        with self._lock:
            wants = self._wants.pop(key, [])
            if kind == Kind.PIECE and (not wants or any(want.keep for want in wants)):
                spool.keep(key, data)
        for want in wants:
            want.deliver((lambda: data) if kind == Kind.PIECE else None)

    def forget(self, call: int) -> None:
        """Drops an ended call's wants. Its caller answers no more, so the next call that waits asks again."""
        with self._lock:
            for key, wants in list(self._wants.items()):
                if not (others := [want for want in wants if want.call != call]):
                    del self._wants[key]
                    continue
                self._wants[key] = others
                if wants[0].call == call:
                    self._link.send(Kind.WANT, others[0].call, key.encode())
