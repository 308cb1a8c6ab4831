"""Plans a preempted job's return, from state alone."""

import contextlib

from msgspec.structs import replace

from muster.engine.plan.model import ClusterPlan
from muster.engine.plan.planner import Request, make_plan
from muster.engine.state.model import ClusterState
from muster.schemas.diagnostics import Diagnostic, MusterError, counted, failure, note
from muster.stacks.cloud import Cloud


def plan_recovery(state: ClusterState, cloud: Cloud, budget: int) -> ClusterPlan | Diagnostic | None:
    """`state` is the live view. Returns a plan, or a note on why there is none, or None if it is not on spot."""
    job = state.job
    if not (job and state.established and state.spec.may_use_spot):
        return None
    is_cut_short = job.status == "starting" and job.recoveries
    if state.spec.power != "running" or state.dozing or job.interrupted or not (job.status == "lost" or is_cut_short):
        return note("Nothing to recover", f"{state.name}: job {job.number} {_fate(state)}.")
    if job.recoveries >= budget:
        detail = (
            f"{state.name} has been brought back {counted(job.recoveries, 'time')}. What is left of it still bills."
        )
        raise failure("Out of retries", detail, "Raise --budget, or apply its spec, or destroy it.")
    request = Request(state.spec, state.origin, state.manifests.get(state.files or "", {}), recovers=True)
    plan = make_plan(request, state, cloud)[0]
    if any(machine.id for machine in plan.machines):
        return plan
    elsewhere = []
    with contextlib.suppress(MusterError):  # the spec may have changed since, so the places are worked out again
        reviewed = {placement.outline for placement in state.reviewed}
        elsewhere = [found for found in cloud.propose(state.spec, None, None).placements if found.outline in reviewed]
    pins = cloud.portable_pins(state.site)
    elsewhere = [replace(found, site=replace(found.site, pins=pins)) for found in elsewhere]
    return replace(plan, placements=(*plan.placements, *elsewhere))


def _fate(state: ClusterState) -> str:
    assert state.job
    if state.spec.power != "running":
        return "waits for `muster start`"
    if state.job.interrupted:
        return "was interrupted by a change that has not finished"
    words = {"failed": "failed by itself", "cancelled": "was cancelled", "running": "is running"}
    return words.get(state.job.status, state.job.status.replace("starting", "is starting"))
