"""Plans a sync and nothing else, for the spec as it was last applied."""

from msgspec.structs import replace

from muster.engine.plans import ClusterPlan
from muster.engine.state.model import ClusterState, Job, Manifest
from muster.engine.steps.planning import Planning
from muster.engine.steps.swapped_mounts import swapped_mounts
from muster.engine.steps.sync import Sync
from muster.schemas.diagnostics import Diagnostic, error, failure, listed
from muster.schemas.spec import ClusterSpec


def plan_sync(state: ClusterState, files: Manifest) -> ClusterPlan:
    """Returns a plan that stores no spec and repeats no script, so the next plan shows what the edits call for."""
    planning = Planning(state.spec, state, state.members, files)
    if swapped := swapped_mounts(planning, [member for member in state.members if member.host.container]):
        detail = f"{next(iter(swapped.values()))} changes between a file and a folder, which takes a new container."
        raise failure("The container must be replaced", detail, "Run `muster apply` with the spec.")
    return ClusterPlan(
        mode="start",  # which goes by the stored spec, follows no job and waits for no probe
        cloud=state.cloud,
        origin=state.origin,
        spec=state.spec,
        basis=state.basis(),
        candidates=(),
        machines=state.machines,
        resources=state.resources,
        changes=tuple(Sync().plan(planning)),
        files=planning.files_fingerprint,
    )


def has_other_mounts(spec: ClusterSpec, applied: ClusterSpec) -> bool:
    """Whether the spec sends other files, or to other places. Both must have their buckets resolved."""

    def sent_by(each: ClusterSpec) -> object:
        return [replace(mount, field=()) for mount in each.mounts], each.checkout

    return sent_by(spec) != sent_by(applied)


def holding_job(state: ClusterState) -> Job | None:
    """Returns the job that keeps its files: a detached one that runs, or is to run again."""
    job = state.job
    return job if state.spec.detach and job and (job.live or job.may_have_exited) else None


def obstacle(state: ClusterState) -> Diagnostic | None:
    """Says why the cluster cannot take a sync now."""
    name, apply = state.name, "Run `muster apply` with the spec."
    if state.complete or not state.members:
        return error("Node is not running", f"{name} has no machines.", apply)
    if state.is_ordered:
        return error("The job has not started", f"{name} waits in a queue, or is being set up.", apply)
    if not state.established or state.in_progress or state.is_pending:
        return error("The last apply did not finish", f"The machines of {name} are not all up.", apply)
    if down := [member for member in state.members if not member.running]:
        fix = f"Run `muster start {name}`." if all(member.machine.id for member in down) else state.how_to_get_machines
        return error("Node is not running", f"Rank {listed(m.rank for m in down)} of {name} is stopped or gone.", fix)
    if job := holding_job(state):
        detail = f"{name} has `detach: true`, so job {job.number} keeps the files that it started with."
        fix = f"`muster submit {name}` runs today's files beside it, and `muster apply --rerun run` restarts it."
        return error("The job keeps its files", detail, fix)
    return None
