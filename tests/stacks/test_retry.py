"""Retries and polling, on a clock that only waits move."""

import subprocess
import sys
import threading

import pytest

from muster.stacks import retry
from muster.stacks.retry import Retry, exponential, full_jitter, poll

pytestmark = pytest.mark.unit


class FakeClock(retry.Clock):
    def __init__(self):
        self.waits = []

    def now(self):
        return sum(self.waits)

    def sleep(self, seconds, interrupt):
        self.waits.append(seconds)
        return interrupt.is_set()


@pytest.fixture
def waits(monkeypatch):
    monkeypatch.setattr(retry, "clock", FakeClock())
    return retry.clock.waits


def raise_next(errors):
    if errors:
        raise errors.pop(0)
    return "done"


def test_an_action_is_retried_with_a_growing_wait_that_is_announced(waits):
    announced = []
    retrying = Retry(OSError, exponential(1, 3), before_wait=lambda error, wait: announced.append(f"{error} {wait:g}"))

    assert retrying(raise_next, [OSError("a"), OSError("b"), OSError("c")]) == "done"
    assert (waits, announced) == ([1, 2, 3], ["a 1", "b 2", "c 3"])


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        pytest.param({"tries": 3}, [1, 2], id="tries"),
        pytest.param({"tries": lambda error: 9 if error.args[0] < 1 else 2}, [1], id="tries-by-error"),
        pytest.param({"timeout": 7}, [1, 2, 4], id="timeout"),
        pytest.param({"when": lambda error: error.args[0] < 2}, [1, 2], id="when"),
        pytest.param({"tries": 2, "retry_after": lambda _: 30}, [31], id="retry-after"),
    ],
)
def test_the_last_error_is_raised_at_a_limit(waits, limit, expected):
    with pytest.raises(OSError, match=f"^{len(expected)}$"):
        Retry(OSError, exponential(1, 60), **limit)(raise_next, [OSError(n) for n in range(9)])
    assert waits == expected


def test_another_error_is_not_retried(waits):
    with pytest.raises(KeyError):
        Retry(OSError, exponential(1, 60))(raise_next, [KeyError()])
    assert waits == []


def test_jitter_stays_in_bounds_after_any_number_of_tries():
    assert 60 <= exponential(2, 60, jitter=1)(5000) <= 61
    assert 0 <= full_jitter(0.2, 5)(5000) <= 5


def test_polling_takes_its_last_turn_at_the_timeout(waits):
    assert list(poll(2, timeout=5)) == [0, 2, 4, 5]
    assert list(poll(2, timeout=0)) == [0]


def test_an_event_interrupts_a_wait():
    closed = threading.Event()
    assert not retry.sleep(0, closed)
    closed.set()
    assert retry.sleep(3600, closed)


def test_tenacity_is_not_imported_before_a_call():
    program = "import sys, muster.stacks.retry; sys.exit('tenacity' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0
