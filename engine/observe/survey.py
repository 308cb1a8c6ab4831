"""One cluster's drift: the findings, and the state with them folded in, from which a plan repairs them."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from muster.engine.cluster import Cluster
from muster.engine.nodes.fleet import in_parallel
from muster.engine.observe.hosts import HostView, look_at
from muster.engine.observe.live import lost_disks, observe
from muster.engine.plan.scripts import script_of
from muster.engine.state.model import HOST_SCRIPTS, ClusterState, Member
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, listed, warning
from muster.schemas.spec import Resources
from muster.stacks import registry
from muster.stacks.errors import NotThisCloud
from muster.stacks.machines import Deviation, LiveMachine

_LOGIN_TIMEOUT = 30


@dataclass
class Survey:
    """Each deviation's subject is an address. An error among the diagnostics is something that was not seen."""

    state: ClusterState
    tails: list[str]
    findings: list[Deviation] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    idle_seconds: int = 0


def survey(store: Store, stored: ClusterState) -> Survey:
    """Writes nothing. Raises only if the cloud cannot be asked which machines exist."""
    backend = registry.open_provisioner(stored.cloud)
    live = backend.observe(stored.identity)
    seen = observe(store, stored, live)
    state = seen.state
    found = Survey(state, seen.tails, [*_power(state), *_job(state)])
    found.diagnostics += (replace(diagnostic, severity="error") for diagnostic in seen.warnings)
    to_repair = list(_strays(state, live))
    existing = tuple(machine for machine in state.machines if machine.id and not machine.fault)
    addresses = {machine.key: machine.address(state.name) for machine in existing}
    if state.established and not state.in_progress:  # or else the resources may rightly be half changed
        try:
            for off in backend.inspect(state.blueprint(existing, state.resources)):
                to_repair.append(replace(off, subject=addresses.get(off.subject, f"{state.name}.{off.subject}")))
        except MusterError as problem:
            found.diagnostics += problem.diagnostics
    if not state.established or state.in_progress or _has_steps_undone(stored):
        found.findings.append(Deviation(state.name, "unfinished", "a finished apply", "one that failed or was cut off"))
    try:
        to_repair += _look_at_hosts(store, found)
    except MusterError as problem:
        found.diagnostics += problem.diagnostics
    found.findings += to_repair
    for off in (off for off in to_repair if off.advice):
        found.diagnostics.append(warning("Cannot be repaired", f"{off.subject}: {off.actual}.", off.advice))
    owed = tuple(off for off in to_repair if not off.advice and not state.in_progress)
    found.state = replace(found.state, deviations=owed, checkpoint_is_stale=state.checkpoint_is_stale or bool(owed))
    return found


def _has_steps_undone(state: ClusterState) -> bool:
    running = [member for member in state.members if member.running]
    hosts = [member.host for member in running]
    wanted = ((m.host, kind) for m in running for kind in HOST_SCRIPTS if script_of(state.spec, m.machine.group, kind))
    records = filter(None, (getattr(host, kind) for host, kind in wanted))
    has_not_run = state.spec.run and (not state.job or state.job.status == "starting")
    is_half_sent = state.files and any(host.files is None for host in hosts)
    return bool(hosts and (has_not_run or is_half_sent or any(record.status != "succeeded" for record in records)))


def _power(state: ClusterState) -> Iterator[Deviation]:
    watched = lost_disks(state) if state.autostopped else state.machines
    for machine in watched if state.established else ():
        address, wanted = machine.address(state.name), "stopped" if machine.standby else state.spec.power
        if machine.fault or not machine.id:
            is_spot = machine.fault == "preempted" or machine.shape.attributes.get("use_spot")
            yield Deviation(address, "preempted" if is_spot else "terminated", wanted, machine.fault or "gone")
        elif machine.power != wanted:
            yield Deviation(address, "stopped" if wanted == "running" else "started", wanted, machine.power)


def _job(state: ClusterState) -> Iterator[Deviation]:
    """A failure that an apply was there to report is no news."""
    job = state.job
    if job and job.status in ("failed", "lost") and not job.reported and state.spec.power == "running":
        how = f"rank {job.failed_rank} exited {job.exit_code}" if job.exit_code else job.status
        yield Deviation(f"{state.name}.run", "job_died", f"job {job.number} running, or finished", how)


def _strays(state: ClusterState, live: list[LiveMachine]) -> Iterator[Deviation]:
    known = state.identity.machines
    for machine in sorted((machine for machine in live if machine.id not in known), key=lambda machine: machine.id):
        actual = f"a {machine.power} {machine.instance_type or 'machine'} with the cluster's tags"
        address = f"{state.name}.stray[{machine.id.rpartition('/')[2]}]"
        yield Deviation(address, "stray", "nothing", actual, machine.id, hourly_cost=_price(state, machine))


def _price(state: ClusterState, machine: LiveMachine) -> float | None:
    """On demand, without its disk."""
    if machine.power == "stopped":
        return 0.0
    wanted = Resources(region=state.site.region, instance_type=machine.instance_type, accelerators=machine.accelerators)
    with contextlib.suppress(NotThisCloud):
        return next((o.price for o in registry.open_catalog(state.cloud).offers(wanted) if machine.instance_type), None)
    return None


def _look_at_hosts(store: Store, found: Survey) -> list[Deviation]:
    """Folds what the hosts say into `found`. Returns what only a change to a machine can repair."""
    state = found.state
    if not any(member.running for member in state.members):
        return []
    login_timeout = min(_LOGIN_TIMEOUT, state.spec.seconds("MUSTER_SSH_TIMEOUT", _LOGIN_TIMEOUT))
    with contextlib.closing(Cluster.of(store, state).connect(state, login_timeout)) as fleet:
        nodes = [node for node in fleet.nodes if node.member.running]
        results = in_parallel(nodes, lambda node: look_at(node, state))
    found.diagnostics += (d for result in results if isinstance(result, MusterError) for d in result.diagnostics)
    views = [(n.member, view) for n, view in zip(nodes, results, strict=True) if isinstance(view, HostView)]
    found.idle_seconds = min(view.idle_seconds for _, view in views) if len(views) == len(nodes) else 0
    hosts = {m.id: replace(m.host, edited=tuple(view.edited), unmounted=view.unmounted) for m, view in views}
    hosts |= {
        member.id: replace(hosts[member.id], start=None, serving=False) for member, view in views if view.has_rebooted
    }
    emptied = {"container": None, "setup": None, "start": None, "serving": False}
    hosts |= {member.id: replace(hosts[member.id], **emptied) for member, view in views if view.has_lost_container}
    found.state = state.with_hosts(hosts)
    deviations = [off for member, view in views for off in _host_deviations(state, member, view)]
    found.findings += (off for off in deviations if off.kind != "not_ready")
    return [off for off in deviations if off.kind == "not_ready"]


def _host_deviations(state: ClusterState, member: Member, view: HostView) -> Iterator[Deviation]:
    address = member.machine.address(state.name)
    where = f" on rank {member.rank}" * (len(member.machine.hosts) > 1)
    if view.edited:
        files = listed((f"{path} {how}" for path, how in view.edited.items()), most=10)
        yield Deviation(address, "file_changed", "the files as they were synced", files + where)
    if view.unmounted:
        yield Deviation(address, "mount_lost", f"a bucket at {listed(view.unmounted)}", f"nothing mounted{where}")
    if view.has_lost_container:
        yield Deviation(address, "container_gone", "its container", f"there is none{where}")
    if view.has_rebooted:
        yield Deviation(address, "job_died", "the daemons that its start commands left", f"it has rebooted{where}")
    if view.failing:
        check, said = view.failing
        actual = ": ".join(filter(None, (f"it fails{where}", said.rpartition("\n")[2][:200])))
        yield Deviation(address, "not_ready", f"{check.kind} `{check.target}` passes", actual)
