"""Credentials in the settings that a cloud or ssh needs as they were typed: user data, proxy commands and such."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from muster.schemas.diagnostics import failure
from muster.schemas.placeholders import named_with_placeholders, names_in, placeholder_for, with_named_values
from muster.schemas.spec import ClusterSpec, Network, Resources

Edit = Callable[[str, str], str]
"""Takes a setting's key and its text, and returns the new text."""

_PROXY_COMMANDS = ("ssh_proxy_command", "proxy_command")
_FREE_TEXT = ("user_data", *_PROXY_COMMANDS)


def hiding(found: dict[str, str]) -> Edit:
    """Returns the edit that replaces credentials with placeholders, and adds them to `found`."""

    @functools.cache
    def hide(key: str, text: str) -> str:
        values: dict[str, str] = {}
        hidden = named_with_placeholders(key, text, values)
        for name, value in values.items():
            if key in _PROXY_COMMANDS and "%h" in value:  # %h may become a machine's id before the value is put back
                pieces = (piece and placeholder_for(piece, found) for piece in value.split("%h"))
                hidden = hidden.replace(f"${{{name}}}", "%h".join(pieces))
            else:
                found[name] = value
        # Stored text is hidden again when it is read, and any difference would replace a machine.
        return hide(key, hidden) if values else text

    return hide


def revealing(values: Callable[[], Mapping[str, str]]) -> Edit:
    """Returns the edit that puts the credentials back. `values` is called only if a text has a placeholder."""

    def reveal(key: str, text: str) -> str:
        if not (names := names_in(text)):
            return text
        if not names <= values().keys():
            detail = f"The cluster's keys lack a credential that was typed into its {key}."
            raise failure("Secret has no value", detail, "Apply the spec, which stores it again.")
        return with_named_values(text, values())

    return reveal


def edit_fields(fields: Mapping[str, Any], edit: Edit) -> dict[str, Any]:
    """Edits the settings among a machine's attributes, or the fields that a change shows."""
    edited = dict(fields)
    for key in _FREE_TEXT:
        if isinstance(fields.get(key), str):
            edited[key] = edit(key, fields[key])
    if isinstance(fields.get("metadata"), dict):
        edited["metadata"] = {key: edit(key, str(text)) for key, text in fields["metadata"].items()}
    if "pod_spec" in fields:
        edited["pod_spec"] = _edit_manifest(fields["pod_spec"], edit)
    return edited


def _edit_manifest(value: Any, edit: Edit, key: str = "") -> Any:
    """Edits the commands, variables and drivers' options in part of a pod's manifest. The last two go by name."""
    if isinstance(value, list):
        return [_edit_manifest(item, edit, key) for item in value]
    if not isinstance(value, dict):
        return edit(key, value) if isinstance(value, str) and key in ("command", "args") else value
    if key in ("volumeAttributes", "options"):
        return {name: edit(name, text) if isinstance(text, str) else text for name, text in value.items()}
    if key == "env" and isinstance(value.get("value"), str):
        return value | {"value": edit(str(value.get("name")), value["value"])}
    return {name: _edit_manifest(inner, edit, name) for name, inner in value.items()}


def edit_spec(spec: ClusterSpec, edit: Edit) -> ClusterSpec:
    def choice(old: Resources) -> Resources:
        return replace(old, **edit_fields({"user_data": old.user_data, "metadata": old.metadata}, edit))

    def network(old: Network) -> Network:
        return replace(old, **edit_fields({"ssh_proxy_command": old.ssh_proxy_command}, edit))

    return replace(
        spec,
        groups=tuple(replace(group, choices=tuple(map(choice, group.choices))) for group in spec.groups),
        network=network(spec.network),
        kubernetes=replace(spec.kubernetes, pod_config=_edit_manifest(spec.kubernetes.pod_config, edit)),
        cloud_networks={cloud: network(old) for cloud, old in spec.cloud_networks.items()},
    )


def without_setting_credentials(spec: ClusterSpec) -> tuple[ClusterSpec, dict[str, str]]:
    """Returns the spec with placeholders in its settings, and their values by name."""
    found: dict[str, str] = {}
    return edit_spec(spec, hiding(found)), found


def placeholders_in_settings(spec: ClusterSpec) -> set[str]:
    names: set[str] = set()

    def collect(key: str, text: str) -> str:
        names.update(names_in(text))
        return text

    edit_spec(spec, collect)
    return names
