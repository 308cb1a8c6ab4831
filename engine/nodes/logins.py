"""Shares SSH connections between the stages of one command, so that it logs in to each node once."""

import contextlib
import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.engine.nodes.connection import Connection

QUICK_LOGIN_TIMEOUT = 10.0
"""Seconds for which a login is tried, where muster can go on without the node."""


class Logins(contextlib.AbstractContextManager["Logins"]):
    """One connection to each node. A stage that finds one broken closes it, and the next call opens another."""

    def __init__(self) -> None:
        self._open: dict[Hashable, Connection] = {}
        self._is_closed = False
        self._lock = threading.Lock()

    def __exit__(self, *problem: object) -> None:
        self.close()

    def get(self, key: Hashable) -> "Connection | None":
        connection = self._open.get(key)
        return connection if connection and not connection.is_closed else None

    def share(self, key: Hashable, connection: "Connection") -> None:
        with self._lock:
            if self._is_closed or self.get(key):
                return
            broken, self._open[key] = self._open.get(key), connection
        if broken:
            broken.close()  # its SSH client may still run

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for connection in self._open.values():
            connection.close()
