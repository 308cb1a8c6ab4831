"""Numbers a job, and starts it on every rank."""

from msgspec.structs import replace

from muster.engine.jobs import history
from muster.engine.jobs.gang import Gang
from muster.engine.nodes.fleet import Fleet
from muster.engine.state.ledger import Ledger
from muster.engine.state.lock import now, who
from muster.engine.state.model import ClusterState, Job, StepInputs
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError


def task_id_of(cluster: str, number: int, moment: str) -> str:
    return f"sky-{moment[:-1].replace('T', '-').replace(':', '-')}_{cluster}_{number}"


def next_job(store: Store, state: ClusterState, inputs: StepInputs, *, recovers: bool) -> Job:
    """Returns a new job, as it is first recorded. The caller holds the lock, under which submits take numbers too."""
    number, started = max(state.jobs_started, Ledger(store, state.name).last_number) + 1, now()
    members = tuple(member.id for member in state.members)
    job = Job(number, task_id_of(state.name, number, started), inputs, members, "starting", started)
    job = replace(job, by=who(), commit=state.applied.commit if state.applied else None, hourly_cost=state.hourly_cost)
    if recovers and state.job:  # a task finds its checkpoints by its id
        return replace(job, task_id=state.job.task_id, recoveries=state.job.recoveries)
    return job


def start_job(
    transaction: Transaction, fleet: Fleet, job: Job, exports: str, secrets: dict[str, str], *, is_followed: bool
) -> None:
    """Stores the job as starting, launches it on every rank, and stores it as running."""
    after_jobs = any(entry.gpus for entry in history.open_jobs(transaction.store, transaction.state))
    if job != transaction.state.job:  # setup has run since it was numbered
        job = replace(job, started_at=now())
    transaction.save(replace(transaction.state, job=job, jobs_started=job.number))
    gang = Gang(fleet, job)
    try:
        gang.launch(exports, secrets, is_followed=is_followed, after_jobs=after_jobs)
    except MusterError:
        transaction.save_job(gang.job)
        raise
    transaction.save_job_by_close(replace(job, status="running"))
