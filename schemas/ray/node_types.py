"""Reads the node types of a Ray file, in any of its three forms, and the count of each."""

import hashlib
import re
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, counted, did_you_mean, error, listed, no_effect, warning
from muster.schemas.document import Field
from muster.schemas.ray.defaults import RayFile
from muster.schemas.spec import MAX_NODES, Overrides

HEAD, WORKER = "head", "worker"
_LEGACY = {"head_node": "ray-legacy-head-node-type", "worker_nodes": "ray-legacy-worker-node-type"}
_LONGEST_NAME = 40
_TUNING = ("upscaling_speed", "idle_timeout_minutes", "idle_timeout_s", "priority")


class NodeType(Struct, frozen=True):
    name: str  # Ray's
    group: str  # muster's
    keys: Field  # its entry in available_node_types, if it has one
    node_config: Field
    advertised: Field  # Ray's `resources`
    count: int
    maximum: int


def group_name(typed: str) -> str:
    """Makes a name valid for a host and a folder. It depends on nothing else in the file, so no edit renames it."""
    if re.fullmatch(rf"[A-Za-z0-9][\w.-]{{0,{_LONGEST_NAME - 1}}}", typed, re.ASCII) and typed.lower() != HEAD:
        return typed
    digest = hashlib.sha256(typed.encode(errors="replace")).hexdigest()[:8]
    return "-".join(["-".join(re.findall("[A-Za-z0-9]+", typed))[: _LONGEST_NAME - 9] or "group", digest])


def read_node_types(file: RayFile, hosts: int, overrides: Overrides, problems: list[Diagnostic]) -> list[NodeType]:
    """Returns the head, then every type that may have workers. `hosts` is how many worker_ips there are."""
    if file.provider == "local":
        types = _static_hosts(file, hosts, problems)
    elif not file.has("available_node_types") and any(file.written[key].value for key in (*_LEGACY, "min_workers")):
        types = _legacy(file, problems)
    else:
        types = _current(file, problems)
    head, *workers = types
    cap = _count(file["max_workers"], hosts)
    if (least := sum(kind.count for kind in workers)) > cap:
        by_default = "" if file.has("max_workers") else " by default"
        detail = f"min_workers adds up to {least}, and max_workers is {cap}{by_default}."
        problems.append(error("Too many workers", detail, f"Set max_workers: {least}", at=("max_workers",)))
    workers = _overridden(workers, overrides, problems)
    total = sum(kind.count for kind in workers)
    if total >= MAX_NODES or (file.provider == "local" and not file.is_on_other_cloud and total > hosts):
        limit = f"worker_ips lists {hosts}" if total < MAX_NODES else f"a cluster may have {MAX_NODES:,} nodes"
        detail = f"This asks for {counted(total, 'worker')}, and {limit}."
        problems.append(error("Too many nodes", detail, "Ask for fewer.", at=("max_workers",)))
    problems += _autoscaling(file, workers, cap)
    return [head, *(kind for kind in workers if kind.count or kind.name != head.name)]


def _count(field: Field, default: int) -> int:
    return int(float(field.text)) if field else default


def _current(file: RayFile, problems: list[Diagnostic]) -> list[NodeType]:
    for key in (key for key in (*_LEGACY, "min_workers") if file.written[key]):
        if key in _LEGACY and file.written[key].value:
            detail = f"{key} cannot be used with available_node_types."
            problems.append(error("Conflicting keys", detail, "Move it into a type's node_config.", at=(key,)))
        else:
            detail = f"{key} is from Ray's older form, and the node types replace it."
            problems.append(no_effect(detail, "Remove it.", at=(key,)))
    section, head = file["available_node_types"], file["head_node_type"].text
    entries, cap = section.entries(), _count(file["max_workers"], 0)
    if head not in entries and (*section.path, head) not in section.invalid:
        detail = f'head_node_type is "{head}"{"" if file.has("head_node_type") else " by default"}, and no type is.'
        fix = did_you_mean(head, entries) or f"Set it to one of {listed(entries) or 'available_node_types'}."
        problems.append(error("Unknown node type", detail, fix, at=("head_node_type",)))
    own = section[head]
    types = [NodeType(head, HEAD, own, own["node_config"], own["resources"], 1, 1)]
    for name, keys in entries.items():
        if "node_config" not in keys.value:
            fix = "Describe its machine there."
            problems.append(error("Missing key", f"{name} has no node_config.", fix, at=keys.path))
        count = _count(keys["min_workers"], 0)
        maximum = _count(keys["max_workers"], count if name == head else max(cap, count))
        if count > maximum:
            detail = f"{name} has min_workers {count} and max_workers {maximum}."
            fix = f"Set its max_workers to {count}."
            problems.append(error("Too many workers", detail, fix, at=keys["max_workers"].path))
        types.append(NodeType(name, group_name(name), keys, keys["node_config"], keys["resources"], count, maximum))
    return types


def _legacy(file: RayFile, problems: list[Diagnostic]) -> list[NodeType]:
    detail = "head_node, worker_nodes and min_workers are read as two node types. Ray 2 refuses this form."
    at = next(file.written[key].path for key in (*_LEGACY, "min_workers") if file.written[key].value)
    problems.append(warning("Ray's older form", detail, "Write available_node_types instead.", at=at))
    counts = [(HEAD, 1, 1), (WORKER, _count(file["min_workers"], 0), _count(file["max_workers"], 0))]
    defaults = file.defaults["available_node_types"].entries().values()
    types = []
    for (key, name), (group, count, maximum), default in zip(_LEGACY.items(), counts, defaults, strict=True):
        own = file.written[key]
        config, advertised = (own, own["resources"]) if own.value else (default["node_config"], default["resources"])
        types.append(NodeType(name, group, file.written["available_node_types"], config, advertised, count, maximum))
    return types


def _static_hosts(file: RayFile, hosts: int, problems: list[Diagnostic]) -> list[NodeType]:
    for key in (key for key in ("available_node_types", "head_node_type", *_LEGACY) if file.written[key]):
        if file.written[key].value:
            detail = "Hosts of your own have no node types."
            problems.append(error("Not supported", detail, f"Remove {key}.", at=(key,)))
        else:
            problems.append(no_effect(f"{key} is empty.", "Remove it.", at=(key,)))
    maximum = min(_count(file["max_workers"], hosts), hosts)
    count = min(_count(file["min_workers"], maximum), hosts)
    absent = file.defaults["available_node_types"]
    head = NodeType("local.cluster.node", HEAD, absent, absent, absent, 1, 1)
    return [head, replace(head, group=WORKER, count=count, maximum=maximum)]


def _overridden(workers: list[NodeType], overrides: Overrides, problems: list[Diagnostic]) -> list[NodeType]:
    """Applies --workers and --num-nodes, which override both min_workers and max_workers."""
    groups = {name: kind.group for kind in workers for name in (kind.name, kind.group)}
    counts = {groups[name]: count for name, count in overrides.workers.items() if name in groups}
    names = [kind.group for kind in _scalable(workers)]
    for name in (name for name in overrides.workers if name not in groups):
        fix = did_you_mean(name, groups) or f"Use {listed(names) or 'a file that has one'}."
        problems.append(error("Unknown node type", f'--workers names "{name}", and there is no such worker type.', fix))
    if overrides.num_nodes and len(names) == 1 and not counts:
        counts = {names[0]: overrides.num_nodes - 1}
    elif overrides.num_nodes:
        detail = "--num-nodes does not say how many workers of each type there are."
        problems.append(error("Not supported", detail, "Pass --workers GROUP=N alone instead."))
    return [replace(k, count=counts[k.group], maximum=counts[k.group]) if k.group in counts else k for k in workers]


def _scalable(workers: list[NodeType]) -> list[NodeType]:
    """Returns the types that allow workers, or else the last one."""
    return [kind for kind in workers if kind.maximum] or workers[-1:]


def _autoscaling(file: RayFile, workers: list[NodeType], cap: int) -> Iterator[Diagnostic]:
    count, maximum = sum(kind.count for kind in workers), min(cap, sum(kind.maximum for kind in workers))
    tuning = [keys[key] for keys in (file.written, *(kind.keys for kind in workers)) for key in _TUNING if keys[key]]
    unused = f" Nothing acts on {listed(dict.fromkeys(field.path[-1] for field in tuning))}." if tuning else ""
    growing = next((kind for kind in workers if kind.maximum > kind.count), None)
    if growing and maximum > count:
        summary = "No autoscaling" if count else "No autoscaling: the head will be alone"
        detail = f"Ray would grow to {counted(maximum, 'worker')} on demand. muster keeps the {count} of min_workers."
        fix = f"Set min_workers, or pass --workers {growing.group}={growing.count + 1}."
        at = growing.keys["min_workers"].path if growing.keys else ("max_workers",)
        yield warning(summary, detail + unused, fix, at=at)
    elif tuning:
        yield warning("No autoscaling", f"Idle nodes are not removed.{unused}", at=tuning[0].path)
