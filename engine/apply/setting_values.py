"""Looks up the credentials that are typed into user data, metadata and proxy commands."""

import os
from collections.abc import Mapping
from pathlib import Path

from muster.engine.plans import ClusterPlan
from muster.engine.state.keys import add_setting_values, read_keys
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import error, raise_errors
from muster.schemas.loader import credentials_in
from muster.schemas.machine_settings import placeholders_in_settings
from muster.schemas.placeholders import placeholder_name


def secure_setting_values(
    plan: ClusterPlan, transaction: Transaction, spec_path: Path | None, given: Mapping[str, str]
) -> dict[str, str]:
    """Returns the values that the plan's settings need. A cluster that has keys gets them sealed there at once."""
    if plan.mode != "apply" or not (names := placeholders_in_settings(plan.spec)):
        return {}
    known = {name: os.environ[name] for name in names if placeholder_name(os.environ.get(name, "")) == name}
    if transaction.current:
        known |= read_keys(transaction.store, plan.name).setting_values()
    known |= given
    if spec_path and not names <= known.keys():
        known = credentials_in(spec_path) | known
    detail = f"{plan.name} needs a credential that was typed into {plan.origin.file}, and is not there now."
    raise_errors(
        error("Secret has no value", detail, f"Apply the spec, or export the credential as {name}.")
        for name in sorted(names - known.keys())
    )
    values = {name: known[name] for name in names}
    if transaction.current:
        add_setting_values(transaction.store, plan.name, values, transaction.put)
    return values
