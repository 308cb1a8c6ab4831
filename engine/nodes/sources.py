"""What the client offers to the nodes, which read it piece by piece."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from muster.engine.agent.messages import encode


@dataclass(frozen=True)
class Source:
    """Bytes that can be read in any order, any number of times.

    One id never stands for two contents, in this command or any other: a hash, or a random word. `read` takes a start
    and a size, runs in the connection's thread, and may raise a MusterError, with which the call then fails.
    """

    id: str
    size: int
    read: Callable[[int, int], bytes]

    @classmethod
    def of_bytes(cls, data: bytes) -> Self:
        return cls(hashlib.sha256(data).hexdigest()[:32], len(data), lambda start, size: data[start : start + size])

    @classmethod
    def of_value(cls, value: object) -> Self:
        """For a large argument that many nodes get, and read with `pieces.read_value`."""
        return cls.of_bytes(encode(value))
