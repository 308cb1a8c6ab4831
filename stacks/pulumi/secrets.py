"""Passes a machine's setting to Pulumi."""

from collections.abc import Mapping
from typing import Any

import pulumi

from muster.schemas.machine_settings import edit_fields, hiding


def secret_if_needed(value: Any, fields: Mapping[str, Any]) -> Any:
    """Has Pulumi encrypt the value in its checkpoint if the machine's settings hold a credential.

    A provider is given the same text either way, so this alone changes no machine.
    """
    found: dict[str, str] = {}
    edit_fields(fields, hiding(found))
    return pulumi.Output.secret(value) if found else value
