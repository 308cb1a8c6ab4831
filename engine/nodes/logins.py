"""Keeps SSH connections open between the stages of one command."""

import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.engine.nodes.calls import Caller

QUICK_LOGIN_TIMEOUT = 10.0
"""Seconds for which a login is tried, where muster can go on without the node."""


class Logins:
    """The connections that no stage is using. One that is put back after `close` is closed instead."""

    def __init__(self) -> None:
        self._idle: dict[Hashable, Caller] = {}
        self._is_closed = False
        self._lock = threading.Lock()

    def take(self, key: Hashable) -> "Caller | None":
        with self._lock:
            return self._idle.pop(key, None)

    def put_back(self, key: Hashable, connection: "Caller") -> None:
        with self._lock:
            is_kept = not self._is_closed and self._idle.setdefault(key, connection) is connection
        if not is_kept:
            connection.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            idle, self._idle = self._idle, {}
        for connection in idle.values():
            connection.close()
