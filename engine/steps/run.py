"""Starts the spec's job, once every host is ready for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from muster.engine.changes import RunChange, StepChange
from muster.engine.state.model import ClusterState, Member
from muster.engine.steps.planning import Planning, ranks_of, shown
from muster.engine.steps.step import Step
from muster.schemas.spec import ClusterSpec

if TYPE_CHECKING:
    from muster.engine.steps.applying import Applying


_FATES = {
    "starting": "was not seen to start",
    "failed": "failed",
    "lost": "was lost with its machine, unless it had finished",
    "stopped": "was stopped with its machines, and runs again unless it had finished",
}


class Run(Step):
    name = "run"

    def plan(self, planning: Planning) -> Iterator[StepChange]:
        job = planning.state.job if planning.state else None
        inputs, address, ranks = planning.run_inputs, planning.address(self.name), ranks_of(planning.members)
        before = shown(job.inputs) if job else None
        if not (inputs and planning.spec.run):
            if job:
                yield StepChange(address, self.name, "delete", "the spec has no run", before, None, ranks)
            return
        if not job:
            reason = "it has not run yet"
        elif job.inputs != inputs:
            reason = planning.explain(job.inputs, inputs, planning.spec.run)
        elif "run" in planning.rerun or "setup" in planning.rerun:
            reason = "asked for with --rerun"
        elif job.must_run_again:
            reason = f"job {job.number} {_FATES.get(job.status, 'is interrupted by a change')}"
        else:
            return
        change = RunChange(address, self.name, "run", reason, before, shown(inputs), ranks, inputs=inputs)
        if job and planning.repeats_job and job.status == "starting":
            change = replace(change, start="resume")
        elif job and planning.repeats_job and job.may_have_exited:
            change = replace(change, start="unless_finished")
        yield change

    def needs_secrets(self, spec: ClusterSpec) -> bool:
        return True

    def is_done_already(self, change: StepChange, applying: Applying) -> bool:
        from muster.engine.jobs.start import had_finished

        if not (isinstance(change, RunChange) and change.start == "unless_finished"):
            return False
        repeats_failed = applying.plan.mode == "apply" and not applying.plan.recovers
        return had_finished(applying.transaction, applying.fleet, applying.report, repeats_failed=repeats_failed)

    def before_hosts(self, applying: Applying) -> None:
        """Cancels the running job. The new run stays pending until it starts."""
        from muster.engine.jobs.start import cancel_previous_job, next_job

        change, state = applying.change(self.name), applying.transaction.state
        if isinstance(change, RunChange):
            applying.next_job = next_job(state, change, applying.plan.recovers)
        if not (change and (old := state.job)):
            return
        if old.live and not applying.resumes_job:
            cancel_previous_job(applying.transaction, applying.fleet, old)
        elif not old.live and applying.change("setup") and not applying.plan.recovers:
            applying.transaction.save_job(replace(old, interrupted=True))

    def after_hosts(self, applying: Applying) -> None:
        from muster.engine.events import Progress
        from muster.engine.jobs.start import start_job

        transaction, fleet = applying.transaction, applying.fleet
        if job := applying.next_job:
            exports = applying.exports_for(self.name)
            start_job(transaction, fleet, job, exports, applying.masks, is_followed=applying.follows_job)
            for node in fleet.nodes:
                applying.report(Progress(transaction.name, node.rank, self.name, "started"))
        elif applying.change(self.name):
            transaction.save(replace(transaction.state, job=None))

    def is_unfinished(self, state: ClusterState, member: Member) -> bool:
        return bool(state.spec.run) and (not state.job or state.job.status == "starting")
