"""What Compute offers: regions, machine types, GPUs, images and quotas."""

import re

from tests.support.gcp.refusals import OperationFailed, not_found
from tests.support.gcp.seed import REGIONS, ZONES
from tests.support.gcp.world import COMPUTE, DEFAULT_ACCOUNT, HOME, PROJECT, PROJECT_NUMBER, answers, last, region_of

_GPU_METRICS = {
    **{f"nvidia-tesla-{m}": f"NVIDIA_{m.upper()}_GPUS" for m in ("t4", "p4", "p100", "v100", "a100")},
    "nvidia-l4": "NVIDIA_L4_GPUS",
    "nvidia-a100-80gb": "NVIDIA_A100_80GB_GPUS",
    # Quotas for the newer ones are per family, and Compute's own API does not show them.
    **dict.fromkeys(("nvidia-h100-80gb", "nvidia-h100-mega-80gb", "nvidia-h200-141gb", "nvidia-b200")),
    "nvidia-rtx-pro-6000": None,
}
_BUILT_IN_GPUS = {
    "a2-highgpu": "nvidia-tesla-a100",
    "a2-megagpu": "nvidia-tesla-a100",
    "a2-ultragpu": "nvidia-a100-80gb",
    "a3-highgpu": "nvidia-h100-80gb",
    "a3-megagpu": "nvidia-h100-mega-80gb",
    "a3-ultragpu": "nvidia-h200-141gb",
    "a4-highgpu": "nvidia-b200",
}
_GB_PER_CPU = {"standard": 4, "highmem": 8, "highcpu": 1, "megamem": 15, "ultramem": 24}
_FAMILIES = "e2|n1|n2|n2d|n4|c2|c2d|c3|c3d|c4|c4a|c4d|t2a|t2d|m1|m3|g2|g4"
_GLOBAL_METRICS = ["GPUS_ALL_REGIONS", "CPUS_ALL_REGIONS", "NETWORKS", "FIREWALLS"]
_REGIONAL_METRICS = [
    *(f"{family}CPUS" for family in ("", "N2_", "N2D_", "E2_", "C2_", "C2D_", "C3_", "A2_", "T2A_", "PREEMPTIBLE_")),
    *(kind + metric for metric in _GPU_METRICS.values() if metric for kind in ("", "PREEMPTIBLE_")),
    *("DISKS_TOTAL_GB", "SSD_TOTAL_GB", "IN_USE_ADDRESSES", "INSTANCES"),
]
_GENEROUS = 100_000


def machine_type(world, zone, name):
    """None where the zone lacks it."""
    gpu = count = None
    if zone not in ZONES or (zone, name) in world.unavailable:
        return None
    if match := re.fullmatch(rf"({_FAMILIES})-({'|'.join(_GB_PER_CPU)})-(\d+)", name):
        cpus, memory = int(match[3]), int(match[3]) * _GB_PER_CPU[match[2]]
        if match[1] == "g2":
            gpu, count = "nvidia-l4", {24: 2, 48: 4, 96: 8}.get(cpus, 1)
        elif match[1] == "g4":
            gpu, count = "nvidia-rtx-pro-6000", max(1, cpus // 48)
    elif (match := re.fullmatch(r"(.*)-(1|2|4|8|16)g", name)) and match[1] in _BUILT_IN_GPUS:
        gpu, count = _BUILT_IN_GPUS[match[1]], int(match[2])
        cpus, memory = 12 * count, 85 * count
    elif name in ("e2-micro", "e2-small", "e2-medium"):
        cpus, memory = 2, {"e2-micro": 1, "e2-small": 2, "e2-medium": 4}[name]
    else:
        return None
    return {
        "name": name,
        "zone": zone,
        "guestCpus": cpus,
        "memoryMb": memory * 1024,
        "architecture": "ARM64" if name.startswith(("t2a", "c4a")) else "X86_64",
        "accelerators": [{"guestAcceleratorType": gpu, "guestAcceleratorCount": count}] if gpu else [],
        "selfLink": f"{COMPUTE}{HOME}/zones/{zone}/machineTypes/{name}",
    }


def has_gpu(world, zone, name):
    return zone in ZONES and name in _GPU_METRICS and (zone, name) not in world.unavailable


def find_image(world, path):
    collection, _, family = path.partition("/family/")
    if not family:
        return world.get(path)
    current = [i for i in world.under(collection) if i.get("family") == family and "deprecated" not in i]
    if not current:
        raise not_found(path)
    return max(current, key=lambda image: image["creationTimestamp"])


def _gpus_counted(world, instance):
    """How many GPUs the instance takes from each quota. Spot uses the ordinary one where its own is zero."""
    region, counted = region_of(last(instance["zone"])), {}
    for gpus in instance.get("guestAccelerators") or ():
        counted["global", "GPUS_ALL_REGIONS"] = gpus["acceleratorCount"]
        if metric := _GPU_METRICS[last(gpus["acceleratorType"])]:
            own = instance["scheduling"]["preemptible"] and world.quotas.get((region, "PREEMPTIBLE_" + metric), 1)
            counted[region, "PREEMPTIBLE_" + metric if own else metric] = gpus["acceleratorCount"]
    return counted


def _usage(world, quota):
    return sum(_gpus_counted(world, i).get(quota, 0) for i in world.every("instances") if i["status"] == "RUNNING")


def check_quota(world, instance):
    for (place, metric), count in _gpus_counted(world, instance).items():
        if _usage(world, (place, metric)) + count > (limit := world.quotas.get((place, metric), _GENEROUS)):
            where = "globally" if place == "global" else f"in region {place}"
            name = f"{metric}-per-project{'' if place == 'global' else '-region'}".replace("_", "-")
            info = {"metricName": f"compute.googleapis.com/{metric.lower()}", "limitName": name, "limit": limit}
            info["dimensions"] = {"global" if place == "global" else "region": place}
            message = f"Quota '{metric}' exceeded.  Limit: {limit:.1f} {where}."
            raise OperationFailed("QUOTA_EXCEEDED", message, 403, [{"quotaInfo": info}])


def _quotas(world, place, metrics):
    metrics = dict.fromkeys([*metrics, *(metric for at, metric in world.quotas if at == place)])
    return [
        {"metric": m, "limit": float(world.quotas.get((place, m), _GENEROUS)), "usage": _usage(world, (place, m))}
        for m in metrics
    ]


@answers("compute.projects.get")
def project(world, call):
    return {
        "name": PROJECT,
        "id": PROJECT_NUMBER,
        "defaultServiceAccount": DEFAULT_ACCOUNT,
        "commonInstanceMetadata": {"items": [{"key": k, "value": v} for k, v in world.project_metadata.items()]},
        "quotas": _quotas(world, "global", _GLOBAL_METRICS),
    }


@answers("compute.regions.get")
def region(world, call):
    if (name := call.params["region"]) not in REGIONS:
        raise not_found(call.path)
    zones = [f"{COMPUTE}{HOME}/zones/{name}-{letter}" for letter in REGIONS[name]]
    return {"name": name, "status": "UP", "zones": zones, "quotas": _quotas(world, name, _REGIONAL_METRICS)}


@answers("compute.zones.get")
def zone(world, call):
    if (name := call.params["zone"]) not in ZONES:
        raise not_found(call.path)
    links = {"region": f"{COMPUTE}{HOME}/regions/{region_of(name)}", "selfLink": COMPUTE + call.path}
    return {"name": name, "status": "UP", **links}


@answers("compute.machineTypes.get")
def get_machine_type(world, call):
    if not (found := machine_type(world, call.params["zone"], call.params["machineType"])):
        raise not_found(call.path)
    return found


@answers("compute.acceleratorTypes.get")
def get_accelerator_type(world, call):
    if not has_gpu(world, call.params["zone"], last(call.path)):
        raise not_found(call.path)
    return {"name": last(call.path), "maximumCardsPerInstance": 8, "selfLink": COMPUTE + call.path}


@answers("compute.images.get", "compute.images.getFromFamily")
def image(world, call):
    return find_image(world, call.path)
