"""The lives of TPU nodes."""

import copy
import re

from tests.support.gcp.operations import tpu_operation
from tests.support.gcp.refusals import Mistake, OperationFailed, Refusal
from tests.support.gcp.seed import ZONES
from tests.support.gcp.world import (
    DEFAULT_ACCOUNT,
    HOME,
    answers,
    check_labels,
    check_tags,
    last,
    now,
    region_of,
    relative,
)

_API = "tpu.projects.locations."
_RUNTIMES = [
    "tpu-ubuntu2204-base",
    "tpu-vm-base",
    "tpu-vm-v4-base",
    "v2-alpha-tpuv5",
    "v2-alpha-tpuv5-lite",
    "v2-alpha-tpuv6e",
]
_PATCHABLE = {"description", "tags", "labels", "metadata", "dataDisks"}
_SCOPES = "https://www.googleapis.com/auth/"


def host_count(accelerator_type):
    kind, size = accelerator_type.split("-")
    if kind in ("v5litepod", "v6e"):
        return 1 if int(size) <= 8 else int(size) // 4
    return max(1, int(size) // 8)


def _zone(path):
    if (zone := path.split("/")[3]) not in ZONES:
        raise Refusal(403, f"Permission denied on 'locations/{zone}' (or it may not exist).")
    return zone


def _types(world, zone):
    return [name for name in world.tpu_types.get(zone, ()) if (zone, name) not in world.unavailable]


def _node(world, path):
    _zone(path)
    if path not in world.resources:
        raise Refusal(404, f"Resource '{path}' was not found")
    return world.resources[path]


def _offers(world, collection):
    if last(collection) == "runtimeVersions":
        return [{"name": f"{collection}/{name}", "version": name} for name in _RUNTIMES]
    return [{"name": f"{collection}/{name}", "type": name} for name in _types(world, _zone(collection))]


@answers(_API + "acceleratorTypes.list", _API + "runtimeVersions.list")
def list_offers(world, call):
    return world.page(call, _offers(world, call.path), last(call.path))


@answers(_API + "acceleratorTypes.get", _API + "runtimeVersions.get")
def get_offer(world, call):
    for offer in _offers(world, call.parent):
        if offer["name"] == call.path:
            return offer
    raise Refusal(404, f"Resource '{call.path}' was not found")


@answers(_API + "nodes.list")
def list_nodes(world, call):
    if "/locations/-/" in call.path:
        return world.page(call, world.every("nodes"), "nodes")
    _zone(call.path)
    return world.page(call, world.under(call.path), "nodes")


@answers(_API + "nodes.get")
def get(world, call):
    return _node(world, call.path)


def _subnet(world, zone, config):
    link = config.get("subnetwork") or last(config.get("network") or "default")
    subnet = world.resources.get(relative(link if "/" in link else f"regions/{region_of(zone)}/subnetworks/{link}"))
    if not subnet or last(subnet["region"]) != region_of(zone):
        raise Refusal(400, f'Cloud TPU was unable to find the subnetwork "{link}" in region "{region_of(zone)}".')
    if last(subnet["network"]) != last(config.get("network") or "default"):
        raise Refusal(400, f'The subnetwork "{link}" does not belong to the given network.')
    return subnet


def _run(world, node):
    if (zone := _zone(node["name"])) in world.exhausted:
        advice = "you can try in another zone where Cloud TPU Nodes are offered"
        raise OperationFailed(8, f'There is no more capacity in the zone "{zone}"; {advice} [EID: 0x{node["id"]}]')
    block = _subnet(world, zone, node["networkConfig"])["ipCidrRange"]
    count, external = host_count(node["acceleratorType"]), node["networkConfig"].get("enableExternalIps")
    addresses = sorted(world.address(block) for _ in range(count))
    node["networkEndpoints"] = [
        {"ipAddress": address, "port": 8470, "accessConfig": {"externalIp": world.address()} if external else {}}
        for address in addresses[1:] + addresses[:1]  # worker order is not address order
    ]
    node.update(state="READY", health="HEALTHY")


def halt(world, node, state="STOPPED"):
    node["state"] = state
    node.pop("health", None)
    for endpoint in node.get("networkEndpoints", ()):
        endpoint["accessConfig"] = {}
    world.machines.stop(node)


def _without_defaults(message):
    return {key: value for key, value in (message or {}).items() if value}


@answers(_API + "nodes.create")
def create(world, call):
    node, zone, name = _without_defaults(copy.deepcopy(call.body)), _zone(call.path), call.params.get("nodeId", "")
    path = f"{call.path}/{name}"
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise Refusal(400, f'Invalid resource name "{name}": use lowercase letters, digits and hyphens.')
    if path in world.resources:
        raise Refusal(409, f"Resource '{path}' already exists")
    if node.get("acceleratorType") not in _types(world, zone):
        raise Refusal(400, f'Accelerator type "{node.get("acceleratorType")}" is not available in zone "{zone}".')
    if node.get("runtimeVersion") not in _RUNTIMES:
        raise Refusal(400, f'Runtime version "{node.get("runtimeVersion")}" is not supported.')
    check_labels(node.get("labels"))
    check_tags(node.get("tags"))
    config = _without_defaults(node.get("networkConfig"))
    subnet = _subnet(world, zone, config)
    node["networkConfig"] = {
        "network": relative(subnet["network"]),
        "subnetwork": relative(subnet["selfLink"]),
    } | config
    account = {"email": DEFAULT_ACCOUNT, "scope": [_SCOPES + "cloud-platform"]}
    node["serviceAccount"] = account = account | _without_defaults(node.get("serviceAccount"))
    if f"{HOME}/serviceAccounts/{account['email']}" not in world.resources:
        raise Refusal(400, f'The service account "{account["email"]}" was not found.')
    account["scope"] = list(dict.fromkeys([*account["scope"], _SCOPES + "pubsub"]))  # the service adds this one
    node["schedulingConfig"] = _without_defaults(node.get("schedulingConfig"))
    node |= {"name": path, "id": world.number(), "state": "CREATING", "createTime": now(), "apiVersion": "V2"}
    world.resources[path] = node

    def boot_up():
        try:
            _run(world, node)
        except OperationFailed:
            world.resources.pop(path, None)
            raise

    return tpu_operation(world, call, path, boot_up)


def _require(node, verb, *states):
    if node["state"] not in states:
        raise Refusal(400, f"Cannot {verb} a node in state {node['state']}.", "FAILED_PRECONDITION")


@answers(_API + "nodes.stop")
def stop(world, call):
    node = _node(world, call.params["name"])
    if host_count(node["acceleratorType"]) > 1:
        raise Refusal(400, f'"StopNode" is not supported on pod nodes: "{node["acceleratorType"]}"')
    if {"spot", "preemptible"} & set(node["schedulingConfig"]):
        raise Refusal(400, '"StopNode" is not supported on preemptible or spot nodes.')
    _require(node, "stop", "READY")
    node["state"] = "STOPPING"
    return tpu_operation(world, call, node["name"], lambda: halt(world, node))


@answers(_API + "nodes.start")
def start(world, call):
    node = _node(world, call.params["name"])
    _require(node, "start", "STOPPED")
    node["state"] = "STARTING"

    def boot_up():
        node["state"] = "STOPPED"
        _run(world, node)

    return tpu_operation(world, call, node["name"], boot_up)


@answers(_API + "nodes.patch")
def patch(world, call):
    node = _node(world, call.path)
    mask = re.sub(r"_(\w)", lambda match: match[1].upper(), call.params.get("updateMask", "")).split(",")
    if strange := set(mask) - _PATCHABLE:
        raise Mistake(f"a TPU's updateMask cannot hold {sorted(strange)}")
    _require(node, "update", "READY", "STOPPED")
    check_labels(call.body.get("labels"))
    check_tags(call.body.get("tags"))

    def apply():
        for key in mask:
            node.pop(key, None)
        node.update(_without_defaults({key: copy.deepcopy(call.body.get(key)) for key in mask}))

    return tpu_operation(world, call, call.path, apply)


@answers(_API + "nodes.delete")
def delete(world, call):
    node = _node(world, call.path)
    node["state"] = "DELETING"

    def remove():
        world.resources.pop(call.path, None)
        world.machines.delete(node)

    return tpu_operation(world, call, call.path, remove)
