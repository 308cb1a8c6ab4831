"""Ends the work on a host whose machine is about to go, so that each job gets TERM in time to save."""

from __future__ import annotations

import contextlib
import os
import time

from . import artifacts, buckets, context, idle, order_progress, peers, steps
from .context import NODE
from .files import publish
from .messages import Refused, remote

_PEERS_TIMEOUT = 7


@remote
def expire(seconds: str, *members: str) -> None:
    """A command, for each host. It returns once the scripts have ended, and what they wrote has reached its bucket."""
    deadline = int(time.time()) + int(seconds)
    order_progress.abandon()
    running = [step for step in _work() if steps.status(step).kind == "running"]
    for step in running:
        steps.mark_stopped(step, "stopped")
    with contextlib.suppress(OSError):  # on a full disk the job gets the usual grace
        idle.hold(int(seconds))
        publish(steps.DEADLINE, str(deadline))
    # No rank gets TERM before all have that mark, or the others' ends would count as the job's failure.
    for _ in context.polling(_PEERS_TIMEOUT if running else 0, longest=0.1):
        if all(steps.DEADLINE.name in os.listdir(NODE.parent / member) for member in members):
            break
    # What a setup has left running may serve the job while that saves.
    jobs = [step for step in _work() if step in running or not step.startswith("setup-")]
    peers.on_each(jobs, lambda step: steps.stop(step, "stopped"), at_once=len(jobs) or 1)  # each needs all the time
    if not buckets.unfinished_uploads(max(0, deadline - int(time.time()))):
        for step in running:
            steps.finish_uploaded(step)
    with contextlib.suppress(Refused):
        artifacts.send_pending()
    buckets.remove_all()  # or a node that others use would keep dead mounts


def _work() -> list[str]:
    """Lists the steps that may have processes here. A run that has ended may, if another rank's srun started them."""
    last = (steps.last(kind) for kind in ("setup", "run"))
    return [*filter(None, last), *(mark.name for mark in NODE.glob("submitted/*"))]
