"""A cluster's job during an apply: ending the old one, starting the new one, and following it."""

import contextlib
from dataclasses import dataclass

from msgspec.structs import replace

from muster.engine.events import Progress, Report
from muster.engine.jobs.gang import Gang, as_exited
from muster.engine.nodes import buckets
from muster.engine.nodes.fleet import Fleet, in_parallel, succeeded
from muster.engine.nodes.node import Node, Unreachable
from muster.engine.observe import recording
from muster.engine.plan.model import ClusterPlan
from muster.engine.state.lock import now
from muster.engine.state.model import Job
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, error, failure, note, warning


@dataclass
class Jobs:
    plan: ClusterPlan
    transaction: Transaction
    fleet: Fleet
    report: Report

    @property
    def _stored(self) -> Job | None:
        return self.transaction.state.job

    def wind_down(self) -> None:
        """Stops the job before its machines go, with its grace period. An unreachable node is not waited for."""
        if (job := self._stored) and job.live:
            stopped = replace(job, status="stopped", interrupted=True, ended_at=now())
            self.transaction.update(job=stopped)
            gang = Gang(self.fleet, job)
            gang.stop("cancelled")
            with contextlib.suppress(MusterError):  # the disks are read again before it is run again
                seen = gang.inspect()
                recording.store_job(self.transaction, seen.job if seen.job.has_exited else stopped, seen.tails)
        elif job and self.plan.mode == "destroy":  # so that `recover` does not bring back what is half destroyed
            self.transaction.update(job=replace(job, interrupted=True))

    def await_uploads(self) -> None:
        mounted = [node for node in self.fleet.nodes if node.member.running and node.member.host.buckets]
        results = in_parallel(mounted, buckets.await_uploads)
        for node, result in zip(mounted, results, strict=True):
            if isinstance(result, Unreachable):
                self.report(warning("Uploads not checked", f"Rank {node.rank} cannot be reached."))
        succeeded([result for result in results if not isinstance(result, Unreachable)])
        if mounted and not any(results) and (job := self._stored) and job.status == "stopped":
            self._finish_uploaded(job, mounted)

    def _finish_uploaded(self, job: Job, nodes: list[Node]) -> None:
        """Records the success of a job that was only waiting for its uploads when it was stopped."""
        in_parallel(nodes, lambda node: node.call("finish_uploaded", job.step_id))
        with contextlib.suppress(MusterError):  # the disks are read again before it is run again
            seen = Gang(self.fleet, job).inspect()
            if exited := as_exited(seen.job):
                recording.store_job(self.transaction, exited, seen.tails)

    def had_finished(self) -> bool:
        """Whether the job that the plan runs again turns out, from the disks, to have finished."""
        if not (self.plan.rechecks_job and (job := self._stored)):
            return False
        if not job.has_exited:
            seen = Gang(self.fleet, job).inspect()
            if not (exited := as_exited(seen.job)):
                return False
            job = exited
            recording.store_job(self.transaction, job, seen.tails)
        if job.status == "failed" and self.plan.mode == "apply" and not self.plan.recovers:
            return False  # only an apply repeats a job that failed
        detail = f"Job {job.number} {job.status} before its machines stopped, so it does not run again."
        self.report(note("The job had finished", detail))
        return True

    def give_way(self) -> None:
        """From here on a run is owed, whatever fails before it starts."""
        old = self._stored
        if old and old.live and not self.plan.resumes_job:
            # Nothing is ended until every node answers: a job that cannot start must not cost the one that runs.
            succeeded(in_parallel(self.fleet.nodes, Node.connect))
            self.transaction.update(job=replace(old, status="cancelled", interrupted=True, ended_at=now()))
            succeeded(Gang(self.fleet, old).stop("cancelled"))
        elif old and not old.live and self.plan.change("setup") and not self.plan.recovers:
            self.transaction.update(job=replace(old, interrupted=True))

    def upcoming(self) -> Job | None:
        if self.plan.resumes_job or not self.plan.run:
            return self._stored if self.plan.run else None
        state = self.transaction.state
        number, started = state.jobs_started + 1, now()
        task_id = f"sky-{started[:-1].replace('T', '-').replace(':', '-')}_{state.name}_{number}"
        job = Job(number, task_id, self.plan.run, tuple(member.id for member in state.members), "starting", started)
        old = self._stored if self.plan.recovers else None  # a task finds its checkpoints by its id
        return replace(job, task_id=old.task_id, recoveries=old.recoveries) if old else job

    def start(self, job: Job, environment: str, secrets: dict[str, str], *, is_followed: bool) -> None:
        self.transaction.update(job=job, jobs_started=job.number)
        gang = Gang(self.fleet, job)
        try:
            gang.launch(environment, secrets, is_followed=is_followed)
        except MusterError:
            self.transaction.update(job=gang.job)
            raise
        self.transaction.update(job=replace(job, status="running"))
        for node in self.fleet.nodes:
            self.report(Progress(self.plan.name, node.rank, "run", "started"))

    def follow(self, job: Job) -> Job:
        """Streams the job to its end, with the lock already free. Raises unless it succeeds."""
        gang, name = Gang(self.fleet, job), self.plan.name
        try:
            seen = gang.follow(self.report, recent_only=not self.plan.change("run"))
        except MusterError as problem:
            unseen = error("Lost sight of the job", "It may still be running.", f"Try `muster logs {name} -f`.")
            raise MusterError(*problem.diagnostics, unseen) from None
        if seen.job.status == "cancelled" and self._was_stopped(job):
            detail = f"Job {job.number} of {name} was stopped with its machines by another command."
            raise failure("Job stopped", detail, f"See what became of it: muster status {name}")
        recording.record_job(
            self.transaction.store, self.transaction.state, replace(seen.job, reported=True), seen.tails
        )
        if seen.job.status != "succeeded":
            raise _failure_of(name, seen.job, seen.tails)
        return seen.job

    def _was_stopped(self, job: Job) -> bool:
        state = self.transaction.store.read(self.plan.name)
        return bool(state and state.job and (state.job.number, state.job.status) == (job.number, "stopped"))


def _failure_of(cluster: str, job: Job, tails: list[str]) -> MusterError:
    if job.status == "cancelled":
        return failure("Job cancelled", f"Job {job.number} of {cluster} was cancelled by another command.")
    rank = job.failed_rank
    if job.status == "lost":
        which = "A rank" if rank is None else f"Rank {rank}"
        return failure("Job lost", f"{which} of {cluster} was lost with its machine.", "Apply again to run it anew.")
    tail = tails[rank] if rank is not None else ""
    others = ", so the other ranks were stopped" * (len(job.members) > 1)
    detail = f"Rank {rank} of {cluster} exited {job.exit_code}{others}." + f" Its last lines:\n{tail}" * bool(tail)
    return failure("Job failed", detail, f"See all of it: muster logs {cluster} --rank {rank}")
