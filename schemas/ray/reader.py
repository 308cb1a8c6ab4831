"""Reads a Ray cluster file into a ClusterSpec."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from muster.schemas import validation
from muster.schemas.diagnostics import Diagnostic, FieldPath, did_you_mean, dotted, error, no_effect, note, warning
from muster.schemas.document import Document, Field
from muster.schemas.ray import provider, roles
from muster.schemas.ray.defaults import RayFile
from muster.schemas.ray.node_types import HEAD, NodeType, group_name, read_node_types
from muster.schemas.ray.open_keys import OpenKeys
from muster.schemas.settings import Settings
from muster.schemas.shared_keys import node_path
from muster.schemas.spec import ClusterSpec, Group, Mount, Overrides, Resources, SshHost
from muster.schemas.task.reader import read_task

_OWN_KEYS = ("envs", "secrets", "power", "protect", "ready", "network", "ssh_keys")
_CLOUDS = {"aws": "aws", "gcp": "gcp", "local": "ssh"}
_REMOVED = ("initial_workers", "autoscaling_mode", "target_utilization_fraction", "worker_default_node_type")
# The planner's errors point at a task file's keys. In a Ray file they point at the first of these that it has.
_EQUIVALENTS: dict[FieldPath, tuple[FieldPath, ...]] = {
    ("resources",): (("available_node_types",), ("head_node",), ("provider",)),
    ("resources", "cloud"): (("provider", "type"),),
    ("resources", "region"): (("provider", "region"), ("provider",)),
    ("network",): (("provider",),),
    ("name",): (("cluster_name",),),
}


def read_ray(document: Document, overrides: Overrides, settings: Settings) -> tuple[ClusterSpec, list[Diagnostic]]:
    """Returns the spec and its diagnostics. If any is an error, the spec must not be used."""
    root, problems = validation.check(document, "ray.schema.json")
    _add_task_positions(document)
    base = _own_keys(document, overrides, settings, problems)
    base = replace(base, name=overrides.name or root["cluster_name"].text or "default")
    kind = root["provider"]["type"].text.lower()
    if not kind:
        if not {("provider",), ("provider", "type")} & root.invalid:
            fix = "Write it like provider: {type: aws, region: us-east-1}"
            problems.append(error("Missing key", "A Ray file needs a provider with a type.", fix, at=("provider",)))
        return base, problems
    file = RayFile(root, kind, overrides.cloud or _CLOUDS.get(kind, kind))
    section = OpenKeys(root["provider"], [])
    hosts = provider.read_hosts(file, section) if kind == "local" else []
    types = read_node_types(file, len(hosts[1:]), overrides, problems)
    machines, network = provider.read_machines(file, section, types, base.network)
    cache_stopped = section.absent() if kind == "local" else section["cache_stopped_nodes"]
    keeps_standby = cache_stopped.flag if cache_stopped else kind == "aws"
    section.skip("type")
    for unread, suggestion in section.unread():
        unread.ignore(f"muster does not read it for {kind}.", suggestion)
    if file.is_on_other_cloud:
        problems += provider.as_warnings(section.problems, f"--cloud {file.cloud} replaces {kind}")
        machines = [_on_other_cloud(machine, file, base.first_choice) for machine in machines]
    else:
        problems += section.problems
    problems += (*_cloud_problems(file, overrides), *_ignored_keys(root))
    groups = tuple(_groups(file, types, machines, hosts, problems))
    problems += _missing_role(file, groups[0])
    mode = {"RAY_AUTH_MODE": file["auth_mode"].text.lower()} if file["auth_mode"] else {}
    token_files = [roles.TOKEN_FILE] if roles.has_token(file) else []
    mounts = _mounts(file, problems)
    head_files = [_on_node(item.text, item, problems) for item in file["cluster_synced_files"].items()]
    spec = replace(
        base,
        groups=groups,
        script_folder="~",
        mounts=mounts,
        envs=dict(sorted((mode | base.envs).items())),
        network=base.network if file.is_on_other_cloud else network,
        head_files=(*head_files, *token_files),
        keeps_standby=keeps_standby,
    )
    return spec, list(dict.fromkeys(problems))


def _own_keys(document: Document, overrides: Overrides, settings: Settings, problems: list[Diagnostic]) -> ClusterSpec:
    """Reads muster's own keys, and their flags, as a task file that has no other keys."""
    own = replace(document, data={key: document.data[key] for key in _OWN_KEYS if key in document.data})
    spec, found = read_task(own, Overrides(gpus=overrides.gpus, envs=overrides.envs), settings, has_container=True)
    problems += found
    return spec


def _add_task_positions(document: Document) -> None:
    for path, candidates in _EQUIVALENTS.items():
        if written := next((at for at in candidates if at in document.positions), None):
            document.positions.setdefault(path, document.positions[written])


def _groups(
    file: RayFile, types: list[NodeType], machines: list[Resources], hosts: list[SshHost], problems: list[Diagnostic]
) -> Iterator[Group]:
    for kind, machine in ((kind, machine) for kind, machine in zip(types, machines, strict=True) if kind.count):
        role, container = roles.read_role(file, kind, problems), roles.read_container(file, kind, problems)
        machine = replace(machine, cloud=file.cloud)
        if hosts and file.cloud == "ssh":
            # A group for each host, so that one leaves the list without touching the others.
            for host in hosts[:1] if kind.group == HEAD else hosts[1:][: kind.count]:
                choice = replace(machine, host=host)
                yield Group(group_name(host.private_address or host.name), 1, (choice,), False, role, container)
        else:
            yield Group(kind.group, kind.count, (machine,), False, role, container)


def _on_other_cloud(machine: Resources, file: RayFile, flags: Resources) -> Resources:
    """Adapts a machine to --cloud. Local nodes accept any request, and other clouds only the portable keys."""
    gpus = flags.accelerators or machine.accelerators
    if file.cloud == "local":
        return replace(machine, accelerators=gpus)
    return Resources(accelerators=gpus, use_spot=machine.use_spot, disk_size=machine.disk_size)


def _cloud_problems(file: RayFile, overrides: Overrides) -> Iterator[Diagnostic]:
    at = ("provider", "type")
    if file.provider not in _CLOUDS and (not overrides.cloud or not file.is_on_other_cloud):
        fix = did_you_mean(file.provider, _CLOUDS) or "Pass --cloud with aws, gcp, kubernetes or local."
        yield error("Cloud not available", f"muster has no {file.provider}. It has aws, gcp and local.", fix, at=at)
    elif file.is_on_other_cloud and file.cloud == "ssh":
        fix = "Write provider: {type: local, head_ip: HOST, worker_ips: [HOST]}"
        yield error("No hosts", "--cloud ssh needs hosts, and this file lists none.", fix, at=at)
    elif file.is_on_other_cloud and (file.cloud != "local" or file.provider not in _CLOUDS):
        detail = f"provider, auth and node_config are for {file.provider}, so nodes get {file.cloud}'s default machine."
        yield warning("Machines are not translated", detail, "To give every node GPUs, pass --gpus.", at=at)
    if overrides.gpus and not file.is_on_other_cloud:
        fix = "Change a node_config, or pass --cloud too."
        yield error("Not supported", "--gpus cannot change the machines that a Ray file names.", fix, at=at)


def _ignored_keys(root: Field) -> Iterator[Diagnostic]:
    for key in (key for key in _REMOVED if root[key]):
        yield no_effect(f"Ray has removed {key}.", "Remove it.", at=(key,))
    if root["no_restart"]:
        fix = "To keep edits from restarting Ray, write watch: {run: []}"
        yield no_effect("Ray restarts only when the plan says so.", fix, at=("no_restart",))
    types = root["available_node_types"].entries().values()
    closed = (root, root["auth"], root["docker"], root["watch"], *types, *(kind["docker"] for kind in types))
    for field in (field for keys in closed for key, field in keys.entries().items() if key.startswith("_")):
        yield no_effect(f"{dotted(field.path)}: keys that start with _ are not read.", at=field.path)


def _missing_role(file: RayFile, head: Group) -> Iterator[Diagnostic]:
    machine, role = head.choices[0], head.role
    if role and file.cloud in ("aws", "gcp") and not (machine.instance_profile or machine.service_account):
        commands = "\n".join(script.text for script in (role.initialize, role.setup, role.start) if script)
        kind = warning if re.search(r"(?m)(^|[\s;|&(])(aws|gcloud|gsutil) |(s3|gs)://", commands) else note
        detail = "Ray would give it full rights to compute and storage. muster gives it none."
        fix = f"If it needs some, set {'IamInstanceProfile' if file.cloud == 'aws' else 'serviceAccounts'}."
        yield kind("The head has no role", detail, fix, at=("resources",))


def _mounts(file: RayFile, problems: list[Diagnostic]) -> tuple[Mount, ...]:
    ignore_files = tuple(name.text for name in file["rsync_filter"].items())
    excludes = tuple(re.sub(r"/\*\*\*$", "/", item.text) for item in file["rsync_exclude"].items())  # *** is rsync's
    mounts: dict[tuple[str, bool], Mount] = {}
    for key, source in file["file_mounts"].entries().items():
        target, takes_name = _on_node(key, source, problems), key.endswith("/")
        if "://" in source.text:
            detail = "A Ray file's mounts are local files and folders."
            problems.append(error("Not supported", detail, "Copy it in setup_commands.", at=source.path))
        mount = Mount(source.text, target, ("file_mounts", key), ignore_files, excludes, takes_name)
        if mounts.setdefault((target, takes_name), mount) is not mount:
            detail = f"Another mount already fills {target}."
            problems.append(error("Two mounts, one target", detail, "Give each its own target.", at=source.path))
    if (continuous := file["file_mounts_sync_continuously"]).flag:
        detail = "Files are sent at each apply, and not in between."
        problems.append(no_effect(detail, at=continuous.path))
    # The inner of two nested mounts goes last, and so wins.
    return tuple(mounts[key] for key in sorted(mounts))


def _on_node(typed: str, field: Field, problems: list[Diagnostic]) -> str:
    path = node_path(typed, "~")
    if not (typed and path):
        detail = f'"{typed}" must be a path on the node, below /, with no ".." in it.'
        problems.append(error("Invalid path", detail, "Write it like ~/data or /data.", at=field.path))
    return path or typed
