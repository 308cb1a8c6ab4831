"""Translates a request for a Compute Engine instance or a TPU node into muster's types."""

import math
import re

from msgspec.structs import replace

from muster.schemas.accelerators import NAMES
from muster.schemas.ray import machine
from muster.schemas.ray.machine import NodeConfig, distinct
from muster.schemas.ray.open_keys import OpenKeys
from muster.schemas.spec import Resources

_SCOPE_PREFIX = "https://www.googleapis.com/auth/"
_GPUS = {name.lower(): name for name in NAMES} | {
    "h100-80gb": "H100",
    "h100-mega-80gb": "H100-MEGA",
    "h200-141gb": "H200",
    "rtx-pro-6000": "RTXPRO6000",
}
# How much one chip counts in the size of a slice.
_TPUS = {"V2": 2, "V3": 2, "V4": 2, "V5P": 2, "V5LITE_POD": 1, "V6E": 1}


def read_node_config(config: OpenKeys, *, is_private: bool) -> NodeConfig:
    is_tpu = not config["machineType"] and (config["acceleratorType"] or config["acceleratorConfig"])
    found = _tpu(config, is_private) if is_tpu else _instance(config, is_private)
    return replace(found, resources=replace(found.resources, labels=config["labels"].pairs()))


def _instance(config: OpenKeys, is_private: bool) -> NodeConfig:
    if not config["machineType"]:
        config["machineType"].invalid("a machine type like n2-standard-8")
    for key in ("acceleratorType", "acceleratorConfig"):
        config[key].reject("a TPU has no machineType.", "Keep one. GPUs go in guestAccelerators.")
    config["sourceInstanceTemplate"].reject("a template hides the machine from a plan.", "Write its settings here.")
    config["canIpForward"].allow("false", "no", because="machines do not forward packets.")
    disk, gpus, kind = _boot_disk(config), _gpus(config), _last_segment(config["machineType"])
    account = config["serviceAccounts"].single("a machine has one account.")
    resources = Resources(
        instance_type=kind or None,
        accelerators=gpus,
        images={"*": image} if (image := disk["sourceImage"].text.removeprefix("global/images/")) else {},
        disk_size=disk["diskSizeGb"].number,
        disk_type=_last_segment(disk["diskType"]) or None,
        use_spot=_is_spot(config["scheduling"], has_gpus=bool(gpus or re.match("[ag][0-9]", kind))),
        reservation=_reservation(config["reservationAffinity"]),
        service_account=_account(account["email"]),
        scopes=_scopes(account["scopes"]),
        security_groups=distinct(*(tag.text for tag in config["tags"]["items"].items())),
        metadata={item["key"].script: item["value"].script for item in config["metadata"]["items"].items()},
    )
    link = config["networkInterfaces"].single(machine.ONE_INTERFACE)
    link["kind"].allow("compute#networkInterface", because="it is of no other kind.")
    for access in link["accessConfigs"].items():
        access["type"].allow("ONE_TO_ONE_NAT", because="machines have IPv4 addresses.")
        access["name"].allow("External NAT", "external-nat", because="the address has the usual name.")
        access["networkTier"].allow("PREMIUM", because="machines use the project's tier.")
    if link and bool(link["accessConfigs"]) == is_private:
        link.reject(machine.ALL_PUBLIC_OR_NONE, "Make its accessConfigs agree with use_internal_ips.")
    return _with_network(resources, link)


def _tpu(config: OpenKeys, is_private: bool) -> NodeConfig:
    scheduling, link, account = config["schedulingConfig"], config["networkConfig"], config["serviceAccount"]
    if (public := link["enableExternalIps"]) and public.flag == is_private:
        public.reject(machine.ALL_PUBLIC_OR_NONE, "Make the two agree.")
    if (name := config["acceleratorType"].text.lower()) and not re.fullmatch(r"v[0-9][a-z]*-[0-9]{1,5}", name):
        config["acceleratorType"].invalid("a TPU type like v4-8")
    resources = Resources(
        accelerators={f"tpu-{name or _slice(config['acceleratorConfig'])}": 1},
        runtime_version=config["runtimeVersion"].text or None,
        use_spot=scheduling["preemptible"].flag | scheduling["spot"].flag,
        reservation="reserved" if scheduling["reserved"].flag else None,
        service_account=_account(account["email"]),
        scopes=_scopes(account["scope"]),
        security_groups=distinct(*(tag.text for tag in config["tags"].items())),
        metadata=config["metadata"].pairs(),
    )
    return _with_network(resources, link)


def _slice(shape: OpenKeys) -> str:
    kind, topology = shape["type"].text.upper(), shape["topology"].text
    if kind not in _TPUS or not re.fullmatch(r"[1-9][0-9]?(x[1-9][0-9]?){1,2}", topology):
        shape.invalid("a mapping like {type: V4, topology: 2x2x2}")
        return "v4-8"
    name = f"{kind.lower().replace('_', '')}-{_TPUS[kind] * math.prod(map(int, topology.split('x')))}"
    shape["topology"].ignore(f"muster asks for a {name}, whose chips Google arranges in its default topology.")
    return name


def _with_network(resources: Resources, link: OpenKeys) -> NodeConfig:
    def path(of: OpenKeys) -> str:
        """Shortens a URL. The project stays, for a shared VPC."""
        return match[0] if (match := re.search("projects/.*", of.text)) else _last_segment(of)

    return NodeConfig(resources, vpcs=distinct(path(link["network"])), subnets=distinct(path(link["subnetwork"])))


def _last_segment(link: OpenKeys) -> str:
    return link.text.rpartition("/")[2]


def _boot_disk(config: OpenKeys) -> OpenKeys:
    disk = config["disks"].single(machine.ONE_DISK)
    disk["boot"].allow("true", "yes", because=machine.ONE_DISK)
    disk["type"].allow("PERSISTENT", because=machine.ONE_DISK)
    disk["mode"].allow("READ_WRITE", because=machine.ONE_DISK)
    disk["autoDelete"].allow("true", "yes", because=machine.DISK_IS_DELETED)
    return disk["initializeParams"]


def _gpus(config: OpenKeys) -> dict[str, int]:
    entry = config["guestAccelerators"].single("a machine has one kind of GPU.")
    count, kind = entry["acceleratorCount"].number or 1, entry["acceleratorType"]
    name = _GPUS.get(re.sub("^nvidia-(tesla-)?", "", _last_segment(kind).lower()))
    if entry and not name:
        kind.invalid("a GPU type like nvidia-tesla-t4")
    return {name: count} if name else {}


def _is_spot(scheduling: OpenKeys, *, has_gpus: bool) -> bool:
    """Whether `scheduling` asks for spot. Ray's own examples write it as a list of mappings."""
    parts = scheduling.items()
    is_spot = False
    for part in parts:
        part["provisioningModel"].allow("STANDARD", "SPOT", because="a machine is on demand, or spot.")
        is_spot |= part["preemptible"].flag | (part["provisioningModel"].text.upper() == "SPOT")
    for part in parts:
        if part["onHostMaintenance"].text.upper() != ("TERMINATE" if is_spot or has_gpus else "MIGRATE"):
            part["onHostMaintenance"].ignore("a machine migrates, unless it is spot or has GPUs.")
        if part["automaticRestart"] and part["automaticRestart"].flag == is_spot:
            part["automaticRestart"].ignore("a machine restarts after a fault of its host, unless it is spot.")
        reason = "a preempted machine is deleted, so that its disk is not left billing."
        part["instanceTerminationAction"].allow("DELETE", because=reason)
    return is_spot


def _reservation(affinity: OpenKeys) -> str | None:
    kinds = ("SPECIFIC_RESERVATION", "ANY_RESERVATION")
    affinity["consumeReservationType"].allow(*kinds, because="a machine may use any open reservation.")
    affinity["key"].allow("compute.googleapis.com/reservation-name", because="reservations go by name.")
    return affinity["values"].single("a machine uses one reservation.").text or None


def _account(email: OpenKeys) -> str | None:
    if email.text and not re.fullmatch(r"[\w.-]+@[\w.-]+", email.text):
        email.invalid("a service account's address")
    return email.text or None


def _scopes(scopes: OpenKeys) -> tuple[str, ...]:
    """Returns the scopes, or none for cloud-platform, which is the default and includes all others."""
    found = distinct(*(scope.text for scope in scopes.items()))
    return () if {"cloud-platform", f"{_SCOPE_PREFIX}cloud-platform"} & {*found} else found
