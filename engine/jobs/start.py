"""Numbers a job, and starts it on every rank."""

from msgspec.structs import replace

from muster.engine.jobs.gang import Gang
from muster.engine.nodes.fleet import Fleet
from muster.engine.state.lock import now
from muster.engine.state.model import ClusterState, Job, StepInputs
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError


def next_job(state: ClusterState, inputs: StepInputs, *, recovers: bool) -> Job:
    """Returns a new job, as it is first recorded."""
    number, started = state.jobs_started + 1, now()
    task_id = f"sky-{started[:-1].replace('T', '-').replace(':', '-')}_{state.name}_{number}"
    job = Job(number, task_id, inputs, tuple(member.id for member in state.members), "starting", started)
    if recovers and state.job:  # a task finds its checkpoints by its id
        return replace(job, task_id=state.job.task_id, recoveries=state.job.recoveries)
    return job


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
    transaction.save_job_by_close(replace(job, status="running"))
