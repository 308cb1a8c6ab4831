"""Makes requests to a bucket at the same time."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait

from muster.engine.state.blobs import R, T

THREAD_NAME = "store requests"
_MAX_THREADS = 10
_SIGNAL_CHECK = 0.1  # a signal that another thread was given is handled only when this one wakes
_INTERRUPT_GRACE = 2


def map_in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Returns the results in order, or raises the first item's error once every thread has ended.

    The threads are daemons, unlike an executor's, so that a stalled request cannot hold up an interrupt.
    """
    jobs: list[tuple[T, Future[R]]] = [(item, Future()) for item in items]
    if len(jobs) == 1:
        return [function(jobs[0][0])]
    failed = threading.Event()

    def work(share: list[tuple[T, Future[R]]]) -> None:
        for number, (item, future) in enumerate(share):
            if number and failed.is_set():
                future.cancel()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function(item))
                except BaseException as problem:
                    failed.set()
                    future.set_exception(problem)

    futures = [future for _, future in jobs]
    try:
        for first in range(min(len(jobs), _MAX_THREADS)):
            threading.Thread(target=work, args=(jobs[first::_MAX_THREADS],), name=THREAD_NAME, daemon=True).start()
        while wait(futures, _SIGNAL_CHECK).not_done:
            pass
    except BaseException:
        failed.set()
        wait(futures, _INTERRUPT_GRACE)  # so that a lock which is being taken just then can be freed
        raise
    return [future.result() for future in futures if not future.cancelled()]
