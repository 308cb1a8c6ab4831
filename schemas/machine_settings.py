"""Credentials in the settings that a cloud or ssh needs as they were typed: user data, metadata and proxy commands."""

from collections.abc import Callable
from typing import Any

import msgspec

from muster.schemas.placeholders import named_with_placeholders
from muster.schemas.spec import ClusterSpec

_FREE_TEXT = ("user_data", "metadata", "ssh_proxy_command", "proxy_command")


def edit_settings(value: Any, edit: Callable[[str, str], str], *, is_inside: bool = False) -> Any:
    """Returns JSON data with `edit(key, text)` in the place of each such setting, at any depth."""
    if isinstance(value, list | tuple):
        return [edit_settings(item, edit) for item in value]
    if not isinstance(value, dict):
        return value
    edited = {}
    for key, inner in value.items():
        if isinstance(inner, str) and (is_inside or key in _FREE_TEXT):
            edited[key] = edit(key, inner)
        else:
            edited[key] = edit_settings(inner, edit, is_inside=key in _FREE_TEXT)
    return edited


def hide_in_settings(value: Any, found: dict[str, str]) -> Any:
    return edit_settings(value, lambda key, text: named_with_placeholders(key, text, found))


def credentials_in_settings(spec: ClusterSpec) -> dict[str, str]:
    """Returns them by their placeholders' names."""
    found: dict[str, str] = {}
    hide_in_settings(msgspec.to_builtins([list(spec.choices), spec.network, spec.cloud_networks]), found)
    return found
