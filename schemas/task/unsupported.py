"""Reports the keys of SkyPilot's format that muster ignores or rejects."""

from collections.abc import Iterator

from muster.schemas.diagnostics import Diagnostic, dotted, error, no_effect, warning
from muster.schemas.document import Field
from muster.schemas.task import config

_SERVER = "It is for SkyPilot's server and managed jobs."
_IGNORED = {
    "pool": "muster starts one plain cluster.",
    "event_callback": _SERVER,
    "api_server_access": _SERVER,
    "inputs": "It only feeds SkyPilot's estimate of egress.",
    "outputs": "It only feeds SkyPilot's estimate of egress.",
    "file_mounts_mapping": "It is internal to SkyPilot.",
    "job_recovery": _SERVER,
    "spot_recovery": _SERVER,
    "priority": _SERVER,
    "priority_class": _SERVER,
    "ephemeral_storage": "It is for Kubernetes.",
    "network_tier": "Nodes get the cloud's standard network.",
}
_REJECTED = {
    "volumes": "muster has no volumes: use a larger disk_size.",
    "volume_mounts": "muster has no volumes: use a larger disk_size.",
    "local_disk": "muster cannot choose machines by their instance storage: name an instance_type.",
}


def check_keys(root: Field) -> Iterator[Diagnostic]:
    resources = root["resources"]
    for section in (root, resources, *resources["any_of"].items(), *resources["ordered"].items()):
        for key, field in section.entries().items():
            if key == "network_tier" and str(field.value).lower() == "standard":
                continue
            if field.value and key in _REJECTED:
                yield error("Not supported", _REJECTED[key], f"Remove {dotted(field.path)}.", at=field.path)
            elif key in _IGNORED or key.startswith("_"):
                yield from _warn_if_set(field, _IGNORED.get(key, "Keys that start with _ are not read."))
        yield from _reject_hook(section["autostop"]["hook"])
        yield from _warn_if_set(section["autostop"]["hook_timeout"], "muster runs no hooks.")
    yield from _check_service(root)
    yield from _check_config(root)


def _check_service(root: Field) -> Iterator[Diagnostic]:
    service = root["service"]
    if service and root["pool"]:
        yield error("Conflicting keys", '"pool" cannot be used with "service".', "Keep one.", at=("pool",))
    for key, field in service.entries().items():
        if key not in ("readiness_probe", "ports") or (key == "ports" and not service["readiness_probe"]):
            yield from _warn_if_set(field, "muster starts one replica, with no balancer.")
    for key in ("endpoint_probe_interval_seconds", "consecutive_failure_threshold_timeout"):
        yield from _warn_if_set(service["readiness_probe"][key], "muster probes only until the server first answers.")


def _check_config(root: Field) -> Iterator[Diagnostic]:
    current, older = config.sections(root)
    if older:
        yield warning("Old key", "experimental.config_overrides is read as config.", "Rename it.", at=older.path)
    for section in (current, older):
        yield from _reject_hook(section["hooks"])
        for part, field in section.entries().items():
            for inner in field.entries().values() if part in ("docker", "gcp") else [field]:
                key = str(inner.path[-1])
                if key not in ("hooks", "run_options", "vpc_name", "subnet_names"):
                    yield from _warn_if_set(inner, "It overrides a setting that only SkyPilot has.")
                elif section is older and current[part][key]:
                    yield from _warn_if_set(inner, "config also sets it, and takes precedence.")


def _warn_if_set(field: Field, reason: str) -> Iterator[Diagnostic]:
    if field:
        yield no_effect(f"{dotted(field.path)}: {reason}", at=field.path)


def _reject_hook(hook: Field) -> Iterator[Diagnostic]:
    if hook.value:
        detail = "muster runs no hooks, and a hook often saves data."
        yield error("Not supported", detail, "Do that work at the end of `run`.", at=hook.path)
