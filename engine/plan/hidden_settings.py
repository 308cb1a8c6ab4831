"""Keeps the credentials in a machine's settings out of what a plan shows and saves."""

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from muster.engine.plan.model import Change, ClusterPlan
from muster.schemas.diagnostics import MusterError
from muster.schemas.loader import credentials_in
from muster.schemas.machine_settings import edit_settings, hide_in_settings
from muster.schemas.placeholders import PREFIX, with_values


def with_settings_hidden(change: Change) -> Change:
    if not (change.is_infrastructure or change.type == "settings"):
        return change
    found: dict[str, str] = {}
    before, after = hide_in_settings([change.before, change.after], found)
    return replace(change, before=before, after=after) if found else change


def for_saving(plan: ClusterPlan) -> ClusterPlan:
    return _edited(plan, lambda fields: hide_in_settings(fields, {}))


def restored(plan: ClusterPlan, spec_path: Path | None) -> ClusterPlan:
    """Takes the values back from the spec. A plan that still lacks one can be shown, but is too stale to apply."""
    if not _lacks_values(plan):
        return plan
    with contextlib.suppress(MusterError):
        values = credentials_in(spec_path).values() if spec_path else ()
        plan = _edited(plan, lambda fields: edit_settings(fields, lambda _, text: with_values(text, values)))
    return replace(plan, basis="stale") if _lacks_values(plan) and plan.mode != "destroy" else plan


def _lacks_values(plan: ClusterPlan) -> bool:
    fields = _fields(plan)
    return bool(edit_settings(fields, lambda _, text: text.replace(f"${{{PREFIX}", "")) != fields)


def _edited(plan: ClusterPlan, edit: Callable[[Any], Any]) -> ClusterPlan:
    fields = _fields(plan)
    if (edited := edit(fields)) == fields:
        return plan
    return replace(msgspec.convert(edited, ClusterPlan), changes=plan.changes)


def _fields(plan: ClusterPlan) -> Any:
    return msgspec.json.decode(msgspec.json.encode(replace(plan, changes=())))
