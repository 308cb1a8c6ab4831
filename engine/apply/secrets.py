"""Secrets' values, which are looked up only at apply and are never stored."""

import os
from collections.abc import Mapping
from pathlib import Path

from muster.engine.plan.model import ClusterPlan
from muster.schemas.diagnostics import error, raise_errors
from muster.schemas.loader import secrets_in


def secret_values(plan: ClusterPlan, spec_path: Path | None, given: Mapping[str, str]) -> dict[str, str]:
    """From --env-file, the environment or the spec, in that order. Only a plan that runs a script needs them."""
    probe = plan.spec.probe if plan.mode == "apply" else None
    is_probed = probe and "$" in "".join([*probe.headers.values(), probe.body or ""])
    users = ("initialize", "container", "setup", "start", "run")
    if not (is_probed or any(change.type in users and change.after for change in plan.changes)):
        return {}
    values = {name: os.environ[name] for name in plan.spec.secrets if name in os.environ} | {**given}
    if spec_path and len(values) < len(plan.spec.secrets):
        values = secrets_in(spec_path) | values
    raise_errors(
        error("Secret has no value", f"{plan.name} needs {name}.", f"Export {name}, and run the command again.")
        for name in plan.spec.secrets
        if name not in values
    )
    return {name: values[name] for name in plan.spec.secrets}
