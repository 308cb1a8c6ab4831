"""Plan and apply for ML clusters. The names below are the whole public API; see docs/python.md."""

# ruff: noqa: F403, F405
import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.engine.api.applying import Callbacks, apply, apply_paths
    from muster.engine.api.clouds import doctor, offers, update_catalog
    from muster.engine.api.costs import cost
    from muster.engine.api.drift import drift
    from muster.engine.api.fetching import fetch
    from muster.engine.api.forwarding import forward
    from muster.engine.api.jobs import cancel, job_status, jobs, logs
    from muster.engine.api.lifecycle import destroy, recover, start, stop
    from muster.engine.api.nodes import copy, execute, ssh_command, ssh_config
    from muster.engine.api.planning import load, plan, plan_paths, show, validate
    from muster.engine.api.state import *
    from muster.engine.api.status import status
    from muster.engine.api.submitting import submit
    from muster.engine.api.syncing import sync
    from muster.engine.api.targets import find_clusters
    from muster.engine.api.watching import watch_status
    from muster.schemas.diagnostics import MusterError

__all__ = [
    "Callbacks",
    "MusterError",
    "apply",
    "apply_paths",
    "cancel",
    "copy",
    "cost",
    "destroy",
    "doctor",
    "drift",
    "execute",
    "fetch",
    "find_clusters",
    "force_unlock",
    "forward",
    "job_status",
    "jobs",
    "load",
    "logs",
    "offers",
    "plan",
    "plan_paths",
    "recover",
    "show",
    "ssh_command",
    "ssh_config",
    "start",
    "state_forget",
    "state_history",
    "state_init",
    "state_list",
    "state_move",
    "state_pull",
    "state_push",
    "state_restore",
    "status",
    "stop",
    "submit",
    "sync",
    "update_catalog",
    "validate",
    "watch_status",
]

_NAMES_BY_MODULE = {
    "engine.api.applying": "Callbacks apply apply_paths",
    "engine.api.clouds": "doctor offers update_catalog",
    "engine.api.drift": "drift",
    "engine.api.forwarding": "forward",
    "engine.api.jobs": "cancel job_status jobs logs",
    "engine.api.nodes": "copy execute ssh_command ssh_config",
    "engine.api.costs": "cost",
    "engine.api.fetching": "fetch",
    "engine.api.submitting": "submit",
    "engine.api.syncing": "sync",
    "engine.api.targets": "find_clusters",
    "engine.api.watching": "watch_status",
    "engine.api.lifecycle": "destroy recover start stop",
    "engine.api.planning": "load plan plan_paths show validate",
    "engine.api.state": "force_unlock state_forget state_history state_init state_list state_move state_pull "
    "state_push state_restore",
    "engine.api.status": "status",
    "schemas.diagnostics": "MusterError",
}


def __getattr__(name: str) -> object:
    # Lazy, so that a command imports only its own module, and a helper process none of the engine.
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            return getattr(importlib.import_module(f"muster.{module}"), name)
    raise AttributeError(f"module 'muster' has no attribute {name!r}")
