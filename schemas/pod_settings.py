"""Reads `config.kubernetes` in a task file, and the table of the same keys in muster.toml."""

from typing import Any

from msgspec.structs import replace

from muster.schemas.accelerators import canonical_name
from muster.schemas.diagnostics import Diagnostic, collecting, dotted, error, no_effect
from muster.schemas.document import Field
from muster.schemas.placeholders import with_placeholders
from muster.schemas.spec import PodSettings

_READ = {
    "": (
        *("pod_config", "custom_metadata", "provision_timeout", "kueue", "quota", "remote_identity"),
        *("set_pod_resource_limits", "ports", "pricing"),
    ),
    "custom_metadata": ("labels", "annotations"),
    "kueue": ("local_queue_name",),
    "quota": ("queue",),
    "pricing": ("accelerators",),
}
_NO_ACCOUNT = ("LOCAL_CREDENTIALS", "SERVICE_ACCOUNT", "NO_UPLOAD")  # SkyPilot's words, which name no account
_MAPS_OF_TEXT = ("labels", "annotations", "nodeSelector", "matchLabels", "volumeAttributes")
_IDS = ("runAsUser", "runAsGroup", "fsGroup")
_LISTS_BY_KEY = {"volumeMounts": "mountPath"} | dict.fromkeys(("env", "volumes", "initContainers"), "name")


def read_pod_settings(section: Field, base: PodSettings, problems: list[Diagnostic]) -> PodSettings:
    """Returns `base` with the section's keys on top."""
    for name, known in _READ.items():
        for key, field in (section[name] if name else section).entries().items():
            if field and key not in known:
                problems.append(no_effect(f"{dotted(field.path)}: muster does not read it.", at=field.path))
    for metadata in (section["custom_metadata"], section["pod_config"]["metadata"]):
        for field in metadata["annotations"].entries().values():
            if with_placeholders(field.text, {}) != field.text:
                detail = f"{dotted(field.path)} holds a credential, which all who can list pods would see."
                problems.append(error("Credential in an annotation", detail, "Put it in a Secret.", at=field.path))
    prices = dict(base.gpu_prices)
    for name, price in section["pricing"]["accelerators"].entries().items():
        with collecting(problems):
            prices[canonical_name(name, price.path)] = float(price.text)
    settings = replace(
        base,
        pod_config=merged(base.pod_config, _plain(section["pod_config"]) or {}),
        labels=base.labels | texts(section["custom_metadata"]["labels"]),
        annotations=base.annotations | texts(section["custom_metadata"]["annotations"]),
        queue=section["kueue"]["local_queue_name"].text or section["quota"]["queue"].text or base.queue,
        gpu_prices=prices,
    )
    if timeout := section["provision_timeout"]:
        settings = replace(settings, provision_timeout=int(float(timeout.text)))
    if identity := section["remote_identity"]:
        settings = replace(settings, service_account=None if identity.text in _NO_ACCOUNT else identity.text)
    if limits := section["set_pod_resource_limits"]:
        is_flag = limits.text.isalpha()
        settings = replace(settings, limit_factor=(1.0 if limits.flag else None) if is_flag else float(limits.text))
    if ports := section["ports"]:
        settings = replace(settings, has_load_balancer=ports.text.lower() == "loadbalancer")
        if ports.text.lower() == "ingress":
            problems.append(no_effect("muster makes no Ingress: the Service stays inside the cluster.", at=ports.path))
    return settings


def texts(section: Field) -> dict[str, str]:
    return {name: field.text for name, field in section.entries().items()}


def _plain(field: Field) -> Any:
    """Returns the value as JSON. What Kubernetes takes only as text stays as it was typed."""
    if isinstance(field.value, dict):
        # An empty key is absent, but for the ids that a cluster may insist on choosing itself.
        return {key: _plain(inner) for key, inner in field.entries().items() if inner or key in _IDS or _is_text(inner)}
    if isinstance(field.value, list):
        return [_plain(item) for item in field.items()]
    return field.value if isinstance(field.value, int | float | None) and not _is_text(field) else field.text


def _is_text(field: Field) -> bool:
    return field.path[-1] == "value" or field.path[-2] in _MAPS_OF_TEXT


def merged(base: Any, patch: Any, key: str = "") -> Any:
    """Lays one part of a pod's manifest over another, as SkyPilot does.

    Mappings merge, and lists grow. An item takes the place of one with its name, and so does the first container.
    """
    if isinstance(base, dict) and isinstance(patch, dict):
        return base | {name: merged(base.get(name), value, name) for name, value in patch.items()}
    if not (isinstance(base, list) and isinstance(patch, list) and base and patch):
        return base if patch == [] and base else patch
    if key == "containers":
        return [merged(base[0], patch[0]), *base[1:], *patch[1:]]
    if by := _LISTS_BY_KEY.get(key):
        taken = [item.get(by) for item in patch]
        return [*(item for item in base if item.get(by) not in taken), *patch]
    return [*base, *(item for item in patch if item not in base)]
