"""Reads what the client offers, such as an archive, in pieces that the relays on the way share."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import Any, Iterable, Iterator

from . import context
from .messages import decode, message

PIECE = 1 << 20
_READ_AHEAD = 4


@message
@dataclass(frozen=True)
class Range:
    """Bytes of a source on the client. One id never stands for two contents."""

    source: str
    start: int
    size: int
    is_kept: bool = False  # this node is a relay, and others may want the same

    def part(self, start: int, size: int) -> Range:
        return replace(self, start=self.start + start, size=size)

    def keys(self) -> Iterator[str]:
        """Names each of its pieces. They end at multiples of PIECE, so that ranges which overlap share them."""
        at, end = self.start, self.start + self.size
        while at < end:
            size = min(PIECE - at % PIECE, end - at)
            yield f"{self.source} {at} {size}"
            at += size

    @classmethod
    def of_key(cls, key: str) -> Range:
        source, start, size = key.rsplit(" ", 2)
        return cls(source, int(start), int(size))


def read(ranges: Iterable[Range]) -> Iterator[bytes]:
    """Yields the ranges' bytes in order. A call reads one such sequence at a time, and to its end."""
    call, asked = context.current(), 0
    wanted = ((key, each.is_kept) for each in ranges for key in each.keys())  # noqa: SIM118 (not a dict)
    while True:
        for key, is_kept in itertools.islice(wanted, _READ_AHEAD - asked):
            call.want(key, is_kept)
            asked += 1
        if not asked:
            return
        asked -= 1
        yield call.take()


def read_value(whole: Range) -> Any:
    """Returns a value that the client offered with `offer_value`."""
    return decode(b"".join(read([whole])))
