"""Ends the work on a machine whose time limit is near, so that each job gets TERM in time to save."""

from __future__ import annotations

import contextlib
import time
from typing import Callable

from . import artifacts, buckets, idle, order_progress, peers, steps
from .context import NODE
from .files import publish
from .messages import Refused, remote


@remote
def expire(seconds: str, *members: str) -> None:
    """A command, for the head. No rank gets TERM before all know, or its end would count as the job's failure."""
    deadline = int(time.time()) + int(seconds)

    def call_all(function: Callable[[int], None]) -> None:
        def call(member: str) -> None:
            with contextlib.suppress(peers.NoAnswer):  # Slurm's own TERM is still to come
                peers.call(member, function, deadline)

        peers.on_each(members, call)

    order_progress.abandon()
    call_all(announce)
    call_all(stop_work)
    peers.close_all()


@remote
def announce(deadline: int) -> None:
    publish(steps.DEADLINE, str(deadline))
    idle.hold(deadline - int(time.time()))
    for step in _work():
        steps.mark_stopped(step, "stopped")


@remote
def stop_work(deadline: int) -> None:
    """Returns once the scripts have ended, and what they wrote has reached its bucket."""
    peers.on_each(_work(), lambda step: steps.stop(step, "stopped"))
    if not buckets.unfinished_uploads(max(0, deadline - int(time.time()))):
        for step in _work():
            steps.finish_uploaded(step)
    with contextlib.suppress(Refused):
        artifacts.send_pending()


def _work() -> list[str]:
    """Lists the steps that may have processes here. A run that has ended may, if another rank's srun started them."""
    setups = [step for step in [steps.last("setup")] if step and steps.status(step).kind == "running"]
    return [*setups, *filter(None, [steps.last("run")]), *(mark.name for mark in NODE.glob("submitted/*"))]
