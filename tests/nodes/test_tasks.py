"""Many nodes' tasks share one thread."""

import threading

import pytest

from muster.engine.nodes import tasks
from muster.schemas.diagnostics import failure

pytestmark = pytest.mark.unit


def test_a_thousand_tasks_wait_for_each_other_in_one_thread():
    arrived, everyone = [], tasks.Event()

    def meet(number):
        arrived.append(number)
        if len(arrived) == 1000:
            everyone.set()
        assert everyone.wait(60)
        return threading.get_ident()

    assert len(set(tasks.on_each(range(1000), meet))) == 1


def test_failures_keep_their_place_and_a_bug_is_raised():
    problem = failure("No")

    def attempt(number):
        if number == 1:
            raise problem
        return tasks.on_each(range(number), lambda inner: 6 // (2 - inner))

    assert tasks.on_each(range(3), attempt) == [[], problem, [3, 6]]
    with pytest.raises(ZeroDivisionError):
        tasks.on_each([3], attempt)


def test_a_lock_admits_as_many_as_it_has_places_and_a_wait_for_it_can_end():
    lock, inside, most = tasks.Lock(2), set(), []

    def visit(number):
        with lock:
            inside.add(number)
            tasks.sleep(0.001)
            most.append(len(inside))
            inside.remove(number)

    tasks.on_each(range(10), visit)
    assert (len(most), max(most)) == (10, 2)
    assert tasks.on_each(range(3), lambda _: lock.acquire(timeout=0.01)) == [True, True, False]


def test_what_blocks_in_a_thread_holds_up_no_other_task():
    done = threading.Event()
    assert tasks.on_each([lambda: tasks.in_thread(lambda: done.wait(60)), done.set], lambda run: run()) == [True, None]
