"""Renews a lease, and reports its loss while there is still time to stop."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from muster.schemas.diagnostics import MusterError

_BEATS_PER_LEASE = 6
_BEATS_BEFORE_GIVING_UP = 4  # which leaves a third of the lease for the holder to stop in
TAKEN = "was taken away"


def _clock() -> float:
    """Returns a time that cannot be set, and that runs on while a laptop sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Heartbeat:
    """Calls `renew` at intervals. That returns False if another process now holds the lease."""

    def __init__(self, lease: float, renew: Callable[[], bool]) -> None:
        self.lease, self._interval, self._renew = lease, lease / _BEATS_PER_LEASE, renew
        self.loss = TAKEN
        self._started_at = self._renewed_at = self._seen_at = 0.0
        self._is_started = self._is_lost = False
        self._ended = threading.Event()
        self._guard = threading.Lock()
        self._callbacks: list[Callable[[], object]] = []

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Wraps the write that takes the lease, and starts renewing. The lease counts from before that write."""
        self._started_at = self._renewed_at = self._seen_at = _clock()
        yield
        self._is_started = True
        threading.Thread(target=self._watch, name="lock heartbeat", daemon=True).start()

    @property
    def is_beating(self) -> bool:
        return self._is_started and not self._ended.is_set()

    @property
    def is_lost(self) -> bool:
        return self._is_lost

    @property
    def age(self) -> float:
        return _clock() - self._started_at

    @property
    def is_overdue(self) -> bool:
        return _clock() - self._renewed_at > 2 * self._interval

    def was_seen_within(self, seconds: float) -> bool:
        """Whether the store has said that the lease is this process's, in reply to a request that young."""
        return _clock() - max(self._seen_at, self._renewed_at) < seconds

    def check(self, is_ours: Callable[[], bool]) -> None:
        asked_at = _clock()
        if is_ours():
            self._seen_at = max(self._seen_at, asked_at)
        else:
            self.lose()

    def on_lost(self, callback: Callable[[], object]) -> None:
        with self._guard:
            if not self._is_lost:
                self._callbacks.append(callback)
                return
        callback()

    def beat(self) -> None:
        asked_at = _clock()
        if self._renew():
            self._renewed_at = max(self._renewed_at, asked_at)
        else:
            self.lose()

    def lose(self, how: str = TAKEN) -> None:
        with self._guard:
            if not self._ended.is_set():
                self._is_lost, self.loss = True, how
                self._ended.set()

    def stop(self) -> bool:
        """Stops renewing. Returns True to the first caller after the start."""
        with self._guard:
            was_started, self._is_started = self._is_started, False
            self._ended.set()
        return was_started

    def _watch(self) -> None:
        """Starts the renewals, each in its own thread so that a hung request delays nothing, and reports a loss."""
        first_try = last_try = self._renewed_at
        while not self._ended.wait(self._interval / 10):
            moment, renewed_at = _clock(), self._renewed_at
            if moment - max(last_try, renewed_at) >= self._interval:
                # A process that was suspended is late through no fault of the store's, so it gets time for one try.
                if first_try <= renewed_at or moment - last_try > 2 * self._interval:
                    first_try = moment
                last_try = moment
                threading.Thread(target=self._try_to_beat, name="lock renewal", daemon=True).start()
            if moment >= max(renewed_at + _BEATS_BEFORE_GIVING_UP * self._interval, first_try + self._interval):
                self.lose("could not be renewed")
        if self._is_lost:
            with contextlib.ExitStack() as calls:  # so that one which raises stops no other
                for callback in self._callbacks:
                    calls.callback(callback)

    def _try_to_beat(self) -> None:
        with contextlib.suppress(MusterError):
            self.beat()
