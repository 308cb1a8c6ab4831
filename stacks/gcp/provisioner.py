"""The provisioner for Compute Engine and the TPU API: it ties the other modules here together."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from muster.schemas.diagnostics import Diagnostic, note
from muster.schemas.spec import Power
from muster.stacks.drift import bucket_gone, machine_deviations, route_gone, rule_deviations
from muster.stacks.errors import CloudError, NoAccess
from muster.stacks.gcp import buckets, errors, firewall, inventory, names, removal, serial_log
from muster.stacks.gcp.network_check import NetworkCheck
from muster.stacks.gcp.preflight import Preflight
from muster.stacks.gcp.session import Json, Session, poll_while_busy
from muster.stacks.machines import Blueprint, Deviation, Identity, LiveMachine, Resource, Site
from muster.stacks.pulumi.provisioner import Program, PulumiProvisioner

_STABLE_STATES = ("RUNNING", "READY", "STOPPED", "TERMINATED", "SUSPENDED")


class GcpProvisioner(PulumiProvisioner):
    """Looks for a cluster in its pinned project. Compute Engine does not say who stopped a machine."""

    login_timeout = 600.0

    def __init__(self) -> None:
        self._session = Session()

    def preflight(self, blueprint: Blueprint, warn: Callable[[Diagnostic], None]) -> list[Site]:
        cluster = blueprint.cluster
        project = cluster.site.pins.get("project") or cluster.network.project or self._session.default_project
        return Preflight(self._session, project, blueprint, warn).sites()

    def program(self, blueprint: Blueprint) -> Program:
        from muster.stacks.gcp.program import ClusterProgram

        return Program(ClusterProgram(blueprint, buckets.to_create(self._session, blueprint)))

    def complete(self, blueprint: Blueprint, discarded: Sequence[Resource]) -> bool:
        session, cluster = self._session, blueprint.cluster
        ids = {machine.key: machine.id for machine in self.observe(cluster)}
        turning = (m for m in blueprint.machines if m.key in ids and m.power != (m.live_power or "running"))
        _set_power(session, {ids[machine.key]: machine.power for machine in turning})
        if "firewall" in blueprint.repairs:
            removal.delete_added_rules(session, cluster)
        for resource in discarded:
            buckets.delete_if_owned(session, resource.attributes["name"], cluster.lineage)
        return False  # the program does not name power, so the checkpoint is as good as it was

    def classify(self, message: str) -> CloudError:
        return errors.classify(message)

    def observe(self, cluster: Identity) -> list[LiveMachine]:
        return inventory.live_machines(self._session, cluster)

    def inspect(self, blueprint: Blueprint) -> list[Deviation]:
        return list(_deviations(self._session, blueprint))

    def remove(self, cluster: Identity, machines: Sequence[LiveMachine]) -> None:
        removal.delete_machines(self._session, machines)

    def sweep(self, cluster: Identity, recorded: Collection[str]) -> None:
        removal.sweep(self._session, cluster, recorded)

    def obstacles(self, cluster: Identity) -> list[str]:
        return inventory.deletion_blockers(self._session, cluster)

    def console(self, cluster: Identity, machine_id: str) -> str:
        if inventory.service_of(machine_id) == "tpu":
            return ""
        return str(self._session.call("GET", "compute", f"{machine_id}/serialPort").get("contents", ""))

    def recorded(self, cluster: Identity, machine_id: str) -> str:
        if inventory.service_of(machine_id) == "tpu":
            return ""
        return serial_log.recorded(self._session, cluster.site.pins["project"], machine_id)

    def upload(self, cluster: Identity, files: Mapping[str, str]) -> None:
        buckets.upload(self._session, files)

    def bucket_place(self, cluster: Identity, bucket: str) -> str:
        return "gs"

    def diagnose(self, known: Sequence[Identity]) -> Iterator[Diagnostic]:
        try:
            project = known[0].site.pins["project"] if known else self._session.default_project
        except NoAccess as problem:
            yield note("GCP", f"{problem.diagnostics[0].summary}, which only applying to GCP needs.")
            return
        self._session.call("GET", "compute", f"projects/{project}")
        yield note("GCP", f"Signed in to the project {project}.")
        yield from super().diagnose(known)


def _deviations(session: Session, blueprint: Blueprint) -> Iterator[Deviation]:
    """Finds drift in a cluster's machines, firewall, route and buckets."""
    cluster, tag = blueprint.cluster, names.shared_name(blueprint.cluster)
    found = {cluster.machines.get(at): machine for at, machine in inventory.machines_of(session, cluster).items()}
    for machine in (machine for machine in blueprint.machines if machine.key in found):
        live, wanted = found[machine.key], machine.shape.attributes
        tags = live.get("tags", {}).get("items", ()) if "machineType" in live else live.get("tags", ())
        yield from machine_deviations(
            machine,
            instance_type=names.last(live.get("machineType", machine.shape.instance_type)),
            disk_size=int(live.get("disks", [{}])[0].get("diskSizeGb", 0)),
            labels=(wanted.get("labels", {}) | names.labels(cluster), live.get("labels", {})),
            groups=({tag, *wanted.get("network_tags", ())}, set(tags)),
        )
    for resource in (resource for resource in blueprint.resources if resource.type == "firewall"):
        expected = {_described(rule, tag) for rule in firewall.rules(resource.attributes, tag).values()}
        active = (rule for rule in inventory.own_rules(session, cluster) if not rule.get("disabled"))
        yield from rule_deviations(expected, {_described(rule, tag) for rule in active})
    check = NetworkCheck(session, cluster.site.pins["project"], cluster.site.region, cluster.network, lambda _: None)
    if blueprint.inspects_route and (problem := check.missing_route(inventory.network_of(cluster))):
        yield route_gone(problem, is_ours=False)  # even in a network that muster made, the route came from Google
    for name in blueprint.buckets:
        if buckets.held_permissions(session, name) is None:
            yield bucket_gone(blueprint, name)


def _described(rule: Json, tag: str) -> str:
    verb, entries = ("allow", rule["allowed"]) if rule.get("allowed") else ("deny", rule["denied"])
    what = "; ".join(" ".join([entry["IPProtocol"], *sorted(entry.get("ports", ()))]) for entry in entries)
    sources = sorted([*rule.get("sourceRanges", ()), *rule.get("sourceTags", ())])
    return f"{verb} {what} from {', '.join(sources).replace(tag, 'the cluster')} at {rule['priority']}"


def _set_power(session: Session, wanted: Mapping[str, Power]) -> None:
    """Stops or starts machines, by id, through the API: Pulumi cannot do so for TPUs, and VMs share their code.

    If some get no capacity, the rest stop again, since part of a gang would only bill.
    """
    with ThreadPoolExecutor(16) as pool:
        attempts = {machine: pool.submit(_set_one, session, machine, power) for machine, power in wanted.items()}
        problems = [problem for attempt in attempts.values() if (problem := attempt.exception())]
        if any(isinstance(problem, CloudError) and problem.may_work_elsewhere for problem in problems):
            started = [machine for machine in wanted if wanted[machine] == "running"]
            with contextlib.suppress(CloudError):
                list(pool.map(lambda machine: _set_one(session, machine, "stopped"), started))
    if problems:
        raise problems[0]


def _set_one(session: Session, machine_id: str, power: Power) -> None:
    """Stops or starts one machine, and waits while it is busy or between states."""
    service = inventory.service_of(machine_id)
    for _ in poll_while_busy(machine_id):
        machine = session.find(service, machine_id)
        if machine is None or inventory.fault_of(machine):
            return  # the engine observes it next, and reports that
        if (state := inventory.state_of(machine)) not in _STABLE_STATES:
            continue
        if inventory.power_of(machine) == power:
            return
        verb = "stop" if power == "stopped" else "resume" if state == "SUSPENDED" else "start"
        try:
            if service == "tpu":
                operation = session.call("POST", service, f"{machine_id}:{verb}", {})
            else:  # a machine with local SSDs, as a3 has, refuses to stop unless it is told what becomes of them
                query = {"discardLocalSsd": "true"} if verb == "stop" else {}
                operation = session.call("POST", service, f"{machine_id}/{verb}", None, **query)
            session.finish(service, operation)
        except CloudError as problem:
            if problem.kind != "busy":
                raise


open_provisioner = GcpProvisioner
