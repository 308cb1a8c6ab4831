"""Retries and polling. Every wait goes through `clock`, which a test can replace."""

import itertools
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, ParamSpec, TypeVar

from msgspec import Struct

E = TypeVar("E", bound=Exception)
P = ParamSpec("P")
T = TypeVar("T")

Backoff = Callable[[int], float]
"""Gives the seconds to wait after so many tries, counted from 1."""


class Clock:
    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float, interrupt: threading.Event) -> bool:
        return interrupt.wait(seconds)


clock = Clock()


def sleep(seconds: float, interrupt: threading.Event | None = None) -> bool:
    """Waits, and returns whether `interrupt` is set, which ends the wait early."""
    return clock.sleep(seconds, interrupt or threading.Event())


def exponential(first: float, longest: float, jitter: float = 0.0) -> Backoff:
    """Doubles the wait from `first` up to `longest`, and adds up to `jitter` seconds at random."""
    return lambda tries: min(first * 2.0 ** min(tries - 1, 64), longest) + random.uniform(0, jitter)


def full_jitter(first: float, longest: float) -> Backoff:
    """Waits a random part of an exponential back-off, so that many callers do not move in step."""
    return lambda tries: random.uniform(0, exponential(first, longest)(tries))


class Retry(Struct, Generic[E], frozen=True):
    """Calls an action again while it raises an `on` for which `when` holds. At a limit, raises its last error."""

    on: type[E]
    backoff: Backoff
    when: Callable[[E], bool] = lambda _: True
    tries: float | Callable[[E], float] = math.inf
    timeout: float = math.inf
    retry_after: Callable[[E], float] = lambda _: 0.0
    """The seconds that the server asked for, which are added to the back-off."""
    before_wait: Callable[[E, float], object] = lambda _error, _seconds: None
    sleep: Callable[[float], object] = sleep

    def __call__(self, action: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        deadline = clock.now() + self.timeout
        try:
            return action(*args, **kwargs)
        except self.on as error:
            first_errors = [error]
        import tenacity  # slow to import, and most commands retry nothing

        def attempt() -> T:
            if first_errors:
                raise first_errors.pop()
            return action(*args, **kwargs)

        def error_of(call: tenacity.RetryCallState) -> E:
            error = call.outcome.exception() if call.outcome else None
            assert isinstance(error, self.on)
            return error

        def gives_up(call: tenacity.RetryCallState) -> bool:
            error = error_of(call)
            tries = self.tries(error) if callable(self.tries) else self.tries
            return call.attempt_number >= tries or clock.now() >= deadline or not self.when(error)

        def wait(seconds: float) -> None:
            self.sleep(float(seconds))

        def announce(call: tenacity.RetryCallState) -> None:
            self.before_wait(error_of(call), call.upcoming_sleep)

        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(self.on),
            stop=gives_up,
            wait=lambda call: self.backoff(call.attempt_number) + self.retry_after(error_of(call)),
            before_sleep=announce,
            sleep=wait,
            reraise=True,
        )(attempt)


def poll(
    interval: float | Backoff, timeout: float = math.inf, sleep: Callable[[float], object] = sleep
) -> Iterator[float]:
    """Yields the seconds elapsed, at once and after each wait. Stops after a turn that ends past the timeout."""
    start = clock.now()
    for tries in itertools.count(1):
        yield clock.now() - start
        if (left := start + timeout - clock.now()) <= 0:
            return
        sleep(min(interval(tries) if callable(interval) else interval, left))
