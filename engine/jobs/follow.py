"""Follows a job to its end, with the cluster's lock already free."""

from msgspec.structs import replace

from muster.engine.events import Report
from muster.engine.jobs.gang import Gang
from muster.engine.jobs.records import record_outcome
from muster.engine.nodes.fleet import Fleet
from muster.engine.state.model import Job
from muster.engine.state.store import Store
from muster.schemas.diagnostics import MusterError, error, failure


def follow_job(store: Store, fleet: Fleet, job: Job, report: Report, *, recent_only: bool) -> Job:
    """Streams the job's logs and records its outcome. Raises unless it succeeds."""
    name = fleet.state.name
    try:
        seen = Gang(fleet, job).follow(report, recent_only=recent_only)
    except MusterError as problem:
        unseen = error("Lost sight of the job", "It may still be running.", f"Try `muster logs {name} -f`.")
        raise MusterError(*problem.diagnostics, unseen) from None
    if seen.job.status == "cancelled" and _was_stopped(store, name, job):
        detail = f"Job {job.number} of {name} was stopped with its machines by another command."
        raise failure("Job stopped", detail, f"See what became of it: muster status {name}")
    record_outcome(store, name, replace(seen.job, reported=True), seen.tails)
    if seen.job.status != "succeeded":
        raise _failure_of(name, seen.job, seen.tails)
    return seen.job


def _was_stopped(store: Store, name: str, job: Job) -> bool:
    state = store.read(name)
    return bool(state and state.job and (state.job.number, state.job.status) == (job.number, "stopped"))


def _failure_of(cluster: str, job: Job, tails: list[str]) -> MusterError:
    if job.status == "cancelled":
        return failure("Job cancelled", f"Job {job.number} of {cluster} was cancelled by another command.")
    rank = job.failed_rank
    if job.status == "lost":
        which = "A rank" if rank is None else f"Rank {rank}"
        return failure("Job lost", f"{which} of {cluster} was lost with its machine.", "Apply again to run it anew.")
    others = ", so the other ranks were stopped" if len(job.members) > 1 else ""
    detail = f"Rank {rank} of {cluster} exited {job.exit_code}{others}."
    if rank is not None and tails[rank]:
        detail += f" Its last lines:\n{tails[rank]}"
    return failure("Job failed", detail, f"See all of it: muster logs {cluster} --rank {rank}")
