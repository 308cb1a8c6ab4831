"""What state says of a machine that has an order. Its hosts' records are stored as they will be once that is done."""

from typing import TYPE_CHECKING

from msgspec.structs import replace

from muster.engine.state.lock import now, time_of
from muster.engine.state.model import ClusterState, Host, Job, JobStatus

if TYPE_CHECKING:
    from muster.engine.agent.order_progress import Progress


def with_order(state: ClusterState, host: Host) -> ClusterState:
    """Returns the state once an order has been left that makes each host so."""
    state = state.with_hosts({member.id: host for member in state.members})
    job = replace(state.job, status="waiting") if state.job and state.job.live else state.job
    return _marked(replace(state, job=job), ordered=True)


def as_if_carried_out(state: ClusterState) -> ClusterState:
    hosts = {
        m.id: replace(m.host, setup=m.host.setup and replace(m.host.setup, status="succeeded")) for m in state.members
    }
    return replace(state.with_hosts(hosts), job=_no_longer_waiting(state.job, "running"))


def reopened(state: ClusterState) -> ClusterState:
    """Returns the state with the order's steps still to do. Any of them may have begun, and is then taken up."""
    hosts = {
        m.id: Host(m.host.endpoint, m.host.host_key, files=m.host.files, setup=m.host.setup) for m in state.members
    }
    return _marked(replace(state.with_hosts(hosts), job=_no_longer_waiting(state.job, "starting")), ordered=False)


def settled(state: ClusterState, progress: "Progress") -> ClusterState:
    """Returns the state as an order has left it, or unchanged while that is open."""
    if progress.status == "open":
        return state
    job = state.job if state.job and state.job.status == "waiting" else None
    if progress.status == "done":
        state = _marked(as_if_carried_out(state), ordered=False)
        return replace(state, job=replace(job, status="running", started_at=time_of(progress.ended))) if job else state
    state, hosts = reopened(state), {}
    for event in progress.events:
        member = state.members[event.rank]
        if event.stage == "setup" and event.status != "started" and (record := member.host.setup):
            record = replace(record, status="succeeded" if event.status == "done" else "failed")
            hosts[member.id] = replace(member.host, setup=record)
    state = state.with_hosts(hosts)
    if not job:
        return state
    job = replace(job, status="lost", started_at=now(), ended_at=now())
    if progress.status != "lost":  # it has not run, so the next apply is to try again
        job = replace(job, status="failed" if progress.status == "failed" else "cancelled", interrupted=True)
    return replace(state, job=job)


def _no_longer_waiting(job: Job | None, status: JobStatus) -> Job | None:
    return replace(job, status=status) if job and job.status == "waiting" else job


def _marked(state: ClusterState, *, ordered: bool) -> ClusterState:
    return replace(state, machines=tuple(replace(machine, ordered=ordered) for machine in state.machines))
