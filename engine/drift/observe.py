"""Folds what the cloud and the nodes say now into a state."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from muster.engine.state.keys import read_keys
from muster.engine.state.model import ClusterState, Host, Machine
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, warning
from muster.stacks import registry
from muster.stacks.backend import Endpoint, LiveMachine

QUICK_PATIENCE = 10.0  # seconds for which SSH is tried, where muster can go on without the node


@dataclass(frozen=True)
class Observation:
    state: ClusterState
    tails: list[str] = field(default_factory=list)  # set when the job was seen to have ended
    warnings: tuple[Diagnostic, ...] = ()


def with_live_machines(state: ClusterState, live: Sequence[LiveMachine], adopt: bool = False) -> ClusterState:
    """A machine that state has no id for is taken in by its key, and only if `adopt` is set."""
    found = {machine.id: machine for machine in live}
    adoptable = {machine.key: machine for machine in live if adopt}
    machines = tuple(_folded(m, found.get(m.id) if m.id else adoptable.get(m.key)) for m in state.machines)
    moved = any(a.id and (a.id, a.power) != (b.id, b.power) for a, b in zip(state.machines, machines, strict=True))
    dozing = state.dozing and not any(machine.id and machine.power == "running" for machine in machines)
    return replace(state, machines=machines, checkpoint_is_stale=state.checkpoint_is_stale or moved, dozing=dozing)


def _folded(machine: Machine, live: LiveMachine | None) -> Machine:
    if live is None and machine.id is None:
        return machine
    if live is None:
        return replace(machine, id=None, fault=None, hosts=(Host(),) * len(machine.hosts))
    endpoints = [*live.endpoints, *[None] * len(machine.hosts)]
    hosts = tuple(
        replace(host if _address(host.endpoint) == _address(endpoint) else host.rebooted(), endpoint=endpoint)
        for host, endpoint in zip(machine.hosts, endpoints, strict=False)
    )
    return replace(machine, id=live.id, power=live.power, fault=live.fault, hosts=hosts)


def _address(endpoint: Endpoint | None) -> tuple[str, int] | None:
    return (endpoint.address, endpoint.port) if endpoint else None


def observe(store: Store, stored: ClusterState, live: Sequence[LiveMachine] | None = None) -> Observation:
    """Writes nothing. A job that cannot be seen is still taken to be running."""
    backend, stored = registry.open_backend(stored.cloud), stored.without_drift()
    state = with_live_machines(stored, backend.observe(stored.identity) if live is None else live)
    if _went_off(stored, state) and backend.halted_themselves(stored.identity):
        return Observation(_dozing(stored, state))
    if not state.job or state.dozing or not (state.job.live or _can_tell_at_last(state)):
        return Observation(state)

    from muster.engine.remote.fleet import Fleet
    from muster.engine.remote.gang import Gang, as_exited

    try:
        with contextlib.closing(Fleet(state, read_keys(store, state.name), backend, QUICK_PATIENCE)) as fleet:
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
    is_due = state.spec.autostop and state.spec.power == "running" and not state.unsettled
    return bool(is_due and was_up and not is_up and not lost_disks(state))


def lost_disks(state: ClusterState) -> list[Machine]:
    """The machines that have gone, though powering off would have kept them."""
    cloud = registry.open_cloud(state.cloud)
    return [machine for machine in state.machines if not machine.id and not cloud.why_unstoppable(machine.shape)]


def _dozing(stored: ClusterState, state: ClusterState) -> ClusterState:
    """Even a machine that has gone keeps its record of steps: that is how a plan knows that nothing has changed."""
    hosts = {member.id: replace(member.host.rebooted(), endpoint=None) for member in stored.members}
    job = replace(state.job, status="ended") if state.job and state.job.status == "running" else state.job
    return replace(state.with_hosts(hosts), job=job, dozing=True)


def _can_tell_at_last(state: ClusterState) -> bool:
    """Whether all the disks that may hold the job's exit status can be read again."""
    job, running = state.job, {member.id for member in state.members if member.running}
    return bool(job and (job.status == "ended" or job.may_have_exited) and running >= {*job.members})
