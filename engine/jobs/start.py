"""Starts a job during an apply, in place of the last one."""

from msgspec.structs import replace

from muster.engine.changes import RunChange
from muster.engine.events import Report
from muster.engine.jobs.gang import Gang, as_exited
from muster.engine.jobs.records import save_outcome
from muster.engine.nodes.fleet import Fleet, in_parallel, succeeded
from muster.engine.nodes.node import Node
from muster.engine.state.lock import now
from muster.engine.state.model import ClusterState, Job
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, note


def next_job(state: ClusterState, change: RunChange, recovers: bool) -> Job | None:
    """Returns the job that the change starts, as it is first recorded."""
    if change.start == "resume":
        return state.job
    number, started = state.jobs_started + 1, now()
    task_id = f"sky-{started[:-1].replace('T', '-').replace(':', '-')}_{state.name}_{number}"
    job = Job(number, task_id, change.inputs, tuple(member.id for member in state.members), "starting", started)
    if recovers and state.job:  # a task finds its checkpoints by its id
        return replace(job, task_id=state.job.task_id, recoveries=state.job.recoveries)
    return job


def had_finished(transaction: Transaction, fleet: Fleet, report: Report, *, repeats_failed: bool) -> bool:
    """Reads from the disks whether the job that was cut short had exited first, and so is not to run again."""
    if not (job := transaction.state.job):
        return False
    if not job.has_exited:
        seen = Gang(fleet, job).inspect()
        if not (job := as_exited(seen.job)):
            return False
        save_outcome(transaction, job, seen.tails)
    if job.status == "failed" and repeats_failed:
        return False
    detail = f"Job {job.number} {job.status} before its machines stopped, so it does not run again."
    report(note("The job had finished", detail))
    return True


def cancel_previous_job(transaction: Transaction, fleet: Fleet, job: Job) -> None:
    """Cancels the job once every node answers: a job that cannot start must not cost the one that runs."""
    succeeded(in_parallel(fleet.nodes, Node.connect))
    transaction.save_job(replace(job, status="cancelled", interrupted=True, ended_at=now()))
    succeeded(Gang(fleet, job).stop("cancelled"))


def start_job(
    transaction: Transaction, fleet: Fleet, job: Job, exports: str, secrets: dict[str, str], *, is_followed: bool
) -> None:
    """Stores the job as starting, launches it on every rank, and stores it as running."""
    transaction.save(replace(transaction.state, job=job, jobs_started=job.number))
    gang = Gang(fleet, job)
    try:
        gang.launch(exports, secrets, is_followed=is_followed)
    except MusterError:
        transaction.save_job(gang.job)
        raise
    transaction.save_job(replace(job, status="running"))
