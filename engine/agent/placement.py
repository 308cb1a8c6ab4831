"""Gives out a cluster's GPUs: first come, first served, and each job as tightly as it fits."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from .messages import message
from .submitted import Seat

_WHOLE = 1_000_000  # shares are counted in integers, so that ten of 0.1 make one GPU


@message
@dataclass(frozen=True)
class Host:
    id: str
    address: str
    gpus: int


class Gpus:
    """How much of each GPU is taken."""

    def __init__(self) -> None:
        self._taken: Counter[tuple[str, int]] = Counter()

    def take(self, seats: list[Seat], gpus: float) -> None:
        for seat in seats:
            for device in seat.devices:
                self._taken[seat.host, device] += _share(gpus)

    def find(self, hosts: list[Host], count: int, gpus: float) -> list[Seat] | None:
        """Returns seats on that many hosts, in the order of their ranks, or None if they are not free."""
        fitting = [(host, devices) for host in hosts if (devices := self._devices_on(host, gpus)) is not None]
        if len(fitting) < count:
            return None
        if gpus:  # the fullest first, which keeps whole GPUs and whole nodes free for larger jobs
            by_fullness = sorted(fitting, key=lambda pair: (-self._taken[pair[0].id, pair[1][0]], self._free(pair[0])))
            fitting = [pair for pair in fitting if pair in by_fullness[:count]]
        return [Seat(host.id, host.address, devices) for host, devices in fitting[:count]]

    def _devices_on(self, host: Host, gpus: float) -> list[int] | None:
        free = [at for at in range(host.gpus) if self._taken[host.id, at] + _share(gpus) <= _WHOLE]
        free.sort(key=lambda at: -self._taken[host.id, at])
        return free[: math.ceil(gpus)] if len(free) >= gpus else None

    def _free(self, host: Host) -> int:
        return sum(_WHOLE - self._taken[host.id, at] for at in range(host.gpus))


def _share(gpus: float) -> int:
    return max(1, round(min(gpus, 1) * _WHOLE))
