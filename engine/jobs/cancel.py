"""Ends a job: on request, to make way for the next, or before its machines or its mounts go."""

import contextlib

from msgspec.structs import replace

from muster.engine.events import Report
from muster.engine.jobs.connect import connected
from muster.engine.jobs.gang import Gang, as_exited
from muster.engine.jobs.records import save_outcome
from muster.engine.nodes.access import Unreachable
from muster.engine.nodes.fleet import Fleet, succeeded
from muster.engine.nodes.node import Node
from muster.engine.nodes.tasks import on_each
from muster.engine.state.lock import now
from muster.engine.state.model import Job
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, failure, listed, warning


def cancel(store: Store, name: str) -> Job | None:
    """Ends the job, all that it has left running, and any unfinished setup. Returns the job if it was live."""
    store.require(name)
    with Transaction(store, name, "cancel") as transaction, connected(store, store.require(name)) as fleet:

        def stop_scripts(node: Node) -> None:
            for record in (record for record in node.member.host.records if record.status == "started"):
                node.call_bash("stop_unfinished", record.id)
            if node.member.host.start:
                node.call_bash("end_last_start", "")

        succeeded(on_each([node for node in fleet.nodes if node.member.running], stop_scripts))
        if fleet.state.spec.is_service:  # which the next apply starts again
            stopped = {m.id: replace(m.host, start=None, serving=False) for m in transaction.state.members}
            transaction.save(transaction.state.with_hosts(stopped))
        if not (job := fleet.state.job):
            return None
        gang = Gang(fleet, job)
        succeeded(gang.stop("cancelled"))
        if not (job.live or job.may_have_exited):
            return None
        seen = gang.inspect()
        # A job that is lost or stopped is cancelled too, or `recover` or `start` would bring it back.
        job = replace(seen.job, status="cancelled" if seen.job.status == "lost" else seen.job.status, interrupted=False)
        save_outcome(transaction, job, seen.tails if any(seen.tails) else [])  # a stopped node tells nothing
        return job if job.status == "cancelled" else None


def cancel_previous_job(transaction: Transaction, fleet: Fleet, job: Job) -> None:
    """Cancels the job once every node answers: a job that cannot start must not cost the one that runs."""
    succeeded(on_each(fleet.nodes, Node.connect))
    transaction.save_job(replace(job, status="cancelled", interrupted=True, ended_at=now()))
    succeeded(Gang(fleet, job).stop("cancelled"))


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
    results = on_each(mounted, _await_uploads_on)
    for node, result in zip(mounted, results, strict=True):
        if isinstance(result, Unreachable):
            report(warning("Uploads not checked", f"Rank {node.rank} cannot be reached."))
    succeeded([result for result in results if not isinstance(result, Unreachable)])
    if mounted and not any(results) and (job := transaction.state.job) and job.status == "stopped":
        on_each(mounted, lambda node: node.call_bash("finish_uploaded", job.step_id))
        with contextlib.suppress(MusterError):  # the disks are read again before it is run again
            seen = Gang(fleet, job).inspect()
            if exited := as_exited(seen.job):
                save_outcome(transaction, exited, seen.tails)


def _await_uploads_on(node: Node) -> None:
    """Waits for a cached mount's uploads. Raises, naming the files, if some are still pending at the timeout."""
    if pending := node.call_bash("unfinished_uploads", str(node.upload_timeout)).decode(errors="replace").splitlines():
        detail = f"Rank {node.rank} has not uploaded {listed(pending, most=20)}, so its machine is kept."
        raise failure("Uploads are pending", detail, "Try again later, or give them up with --abandon-uploads.")
