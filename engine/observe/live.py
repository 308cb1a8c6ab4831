"""Folds what the cloud and the nodes say now into a state."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from muster.engine.cluster import Cluster
from muster.engine.nodes.logins import QUICK_LOGIN_TIMEOUT
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.model import ClusterState, Machine
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, warning
from muster.stacks import registry
from muster.stacks.machines import LiveMachine


@dataclass(frozen=True)
class Observation:
    state: ClusterState
    tails: list[str] = field(default_factory=list)  # set when the job was seen to have ended
    warnings: tuple[Diagnostic, ...] = ()


def observe(store: Store, stored: ClusterState, live: Sequence[LiveMachine] | None = None) -> Observation:
    """Writes nothing. A job that cannot be seen is still taken to be running."""
    backend, stored = registry.open_provisioner(stored.cloud), stored.without_drift()
    state = with_live_machines(stored, backend.observe(stored.identity) if live is None else live)
    if _went_off(stored, state) and backend.halted_themselves(stored.identity):
        return Observation(_autostopped(stored, state))
    if not state.job or state.autostopped or not (state.job.live or _can_tell_at_last(state)):
        return Observation(state)

    from muster.engine.jobs.gang import Gang, as_exited

    try:
        with contextlib.closing(Cluster.of(store, state).connect(state, QUICK_LOGIN_TIMEOUT)) as fleet:
            seen = Gang(fleet, state.job).inspect()
    except MusterError as problem:
        if state.job.may_have_exited:  # the apply that would run it again looks for itself
            return Observation(state)
        first = problem.diagnostics[0]
        return Observation(
            state, warnings=(warning("Cannot see the job", f"{first.summary}. {first.detail}", first.fix),)
        )
    job = seen.job
    if state.job.may_have_exited:
        exited = as_exited(job)
        return Observation(replace(state, job=exited), seen.tails) if exited else Observation(state)
    if state.job.status == "ended" and job.status == "lost":  # autostop did not wait for it
        job = replace(job, status="stopped", failed_rank=None)
    return Observation(replace(state, job=job), [] if job.live else seen.tails)


def _went_off(stored: ClusterState, state: ClusterState) -> bool:
    was_up, is_up = (any(member.running for member in each.members) for each in (stored, state))
    is_due = state.spec.autostop and state.spec.power == "running" and not state.in_progress
    return bool(is_due and was_up and not is_up and not lost_disks(state))


def lost_disks(state: ClusterState) -> list[Machine]:
    """The machines that have gone, though powering off would have kept them."""
    cloud = registry.open_catalog(state.cloud)
    return [machine for machine in state.machines if not machine.id and cloud.capabilities(machine.shape).can_stop]


def _autostopped(stored: ClusterState, state: ClusterState) -> ClusterState:
    """Even a machine that has gone keeps its record of steps: that is how a plan knows that nothing has changed."""
    hosts = {member.id: replace(member.host.rebooted(), endpoint=None) for member in stored.members}
    job = replace(state.job, status="ended") if state.job and state.job.status == "running" else state.job
    return replace(state.with_hosts(hosts), job=job, autostopped=True)


def _can_tell_at_last(state: ClusterState) -> bool:
    """Whether all the disks that may hold the job's exit status can be read again."""
    job, running = state.job, {member.id for member in state.members if member.running}
    return bool(job and (job.status == "ended" or job.may_have_exited) and running >= {*job.members})
