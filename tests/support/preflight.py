"""Runs a cloud's preflight in this process."""

import muster
from muster import MusterError
from muster.engine.state.blueprints import blueprint_of
from muster.stacks import registry


def preflight_findings(cloud, pins=()):
    """Returns what the preflight says of a new cluster from train.yaml, as "severity: summary"."""
    (plan,) = muster.plan(muster.load("train.yaml")).clusters
    state, found = plan.first_state("new", plan.candidates[0].site), []
    state.site.pins.update(pins)
    try:
        registry.open_provisioner(cloud).preflight(blueprint_of(state, plan.machines, plan.resources), found.append)
    except MusterError as refusal:
        found += refusal.diagnostics
    return [f"{diagnostic.severity}: {diagnostic.summary}" for diagnostic in found]
