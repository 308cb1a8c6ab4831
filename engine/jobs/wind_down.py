"""Stops a job, and waits for its uploads, before an apply takes its machines or its mounts away."""

import contextlib

from msgspec.structs import replace

from muster.engine.events import Report
from muster.engine.jobs.gang import Gang, as_exited
from muster.engine.jobs.records import save_outcome
from muster.engine.nodes import buckets
from muster.engine.nodes.fleet import Fleet, in_parallel, succeeded
from muster.engine.nodes.node import Unreachable
from muster.engine.state.lock import now
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, warning


def stop_job(transaction: Transaction, fleet: Fleet, *, is_destroying: bool) -> None:
    """Stops the job, with its grace period. An unreachable node is not waited for."""
    if (job := transaction.state.job) and job.live:
        stopped = replace(job, status="stopped", interrupted=True, ended_at=now())
        transaction.save_job(stopped)
        gang = Gang(fleet, job)
        gang.stop("cancelled")
        with contextlib.suppress(MusterError):  # the disks are read again before it is run again
            seen = gang.inspect()
            save_outcome(transaction, seen.job if seen.job.has_exited else stopped, seen.tails)
    elif job and is_destroying:  # so that `recover` does not bring back what is half destroyed
        transaction.save_job(replace(job, interrupted=True))


def await_uploads(transaction: Transaction, fleet: Fleet, report: Report) -> None:
    """Waits until the mounted buckets have all that was written. A job that waited only for that has succeeded."""
    mounted = [node for node in fleet.nodes if node.member.running and node.member.host.buckets]
    results = in_parallel(mounted, buckets.await_uploads)
    for node, result in zip(mounted, results, strict=True):
        if isinstance(result, Unreachable):
            report(warning("Uploads not checked", f"Rank {node.rank} cannot be reached."))
    succeeded([result for result in results if not isinstance(result, Unreachable)])
    if mounted and not any(results) and (job := transaction.state.job) and job.status == "stopped":
        in_parallel(mounted, lambda node: node.call("finish_uploaded", job.step_id))
        with contextlib.suppress(MusterError):  # the disks are read again before it is run again
            seen = Gang(fleet, job).inspect()
            if exited := as_exited(seen.job):
                save_outcome(transaction, exited, seen.tails)
