"""`python request_chains.py FILE MUSTER ARGUMENT...` runs muster, and writes its requests to the state bucket to FILE.

Each has its place in the longest chain of requests that wait for one another. That is a logical clock, which a request
thread takes from its starter and hands on with a result, so it is the same on any machine. All other threads share one.
"""

import json
import math
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

from muster.engine.cli.main import main
from muster.engine.state import heartbeat, request_threads, store
from muster.stacks import registry

start, open_bucket = threading.Thread.start, registry.open_state_bucket


def own_clock():
    thread = threading.current_thread()
    return thread if thread.name == request_threads.THREAD_NAME else threading.main_thread()


def start_with_clock(thread):
    thread.depth = own_clock().depth
    start(thread)


class FutureWithClock(Future):
    depth = 0

    def set_result(self, result):
        self.depth = own_clock().depth
        super().set_result(result)

    def result(self, timeout=None):
        result = super().result(timeout)
        own_clock().depth = max(own_clock().depth, self.depth)
        return result


class CountedBucket:
    def __init__(self, scheme, name):
        self._bucket = open_bucket(scheme, name)

    def __getattr__(self, method):
        def request(key, *more, **options):
            own_clock().depth += 1
            with log.open("a") as lines:
                print(json.dumps([own_clock().depth, method, key]), file=lines)
            return getattr(self._bucket, method)(key, *more, **options)

        return request


if __name__ == "__main__":
    log, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    threading.main_thread().depth = 0
    threading.Thread.start, request_threads.Future = start_with_clock, FutureWithClock
    registry.open_state_bucket = CountedBucket
    # So that a slow machine adds no renewal, and no second look at the lock or the state.
    heartbeat._clock, store.RECENT = lambda: 0.0, math.inf
    main()
