"""The public API. The command line is built on it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from muster.engine.plan import default_store, gather, guards, origins
from muster.engine.plan.model import Mode, Plan
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, error, failure, listed, raise_errors
from muster.schemas.loader import SpecFile, load_specs
from muster.schemas.settings import find_settings
from muster.schemas.spec import Overrides

if TYPE_CHECKING:
    from muster.engine.apply.runner import Outcome
    from muster.engine.events import Report

__all__ = ["MusterError", "apply", "load", "plan"]

PathLike = str | os.PathLike[str]


def load(
    *paths: PathLike,
    name: str | None = None,
    cloud: str | None = None,
    gpus: str | None = None,
    num_nodes: int | None = None,
    envs: Mapping[str, str] | None = None,
    env_file: PathLike | None = None,
    workers: Mapping[str, int] | None = None,
) -> list[SpecFile]:
    """Reads specs, or folders of them. Raises MusterError with every mistake found."""
    file = None if env_file is None else os.fspath(env_file)
    overrides = Overrides(name, cloud, gpus, num_nodes, dict(envs or {}), dict(workers or {}), file)
    specs, diagnostics = load_specs([Path(path) for path in paths], overrides)
    raise_errors(diagnostics)
    return specs


def plan(
    specs: Sequence[SpecFile],
    *,
    state: PathLike | None = None,
    destroy: bool = False,
    replace: Iterable[str] = (),
    rerun: Iterable[str] = (),
    refresh: bool = False,
    repair: bool = False,
    folders: Iterable[PathLike] = (),
    max_hourly_cost: float | None = None,
) -> Plan:
    """Compares specs with stored state. It writes only to the cache, and is offline without `refresh` or `repair`."""
    whole = [Path(folder) for folder in folders]
    settings = [*(file.settings for file in specs), *map(find_settings, whole)]
    addresses = {os.fspath(state)} if state else {each.state for each in settings}
    if len(addresses) > 1:
        raise failure("Several stores", "These specs' muster.toml files name different stores.", "Plan them apart.")
    address = next(iter(addresses), None)
    if destroy:
        address = address or default_store.default_address([file.path for file in specs])
        store = Store(address)
        names = [
            name for f in specs for name in ([f.spec.name] if f.name_was_given else origins.stored_names(f.path, store))
        ]
        return plan_stored(names, "destroy", address, refresh=refresh)
    look = _surveyed if repair else _live_view if refresh else None
    made = gather.plan_specs(specs, address, list(replace), list(rerun), look, whole)
    clusters = (msgspec.structs.replace(cluster, repairs=repair) for cluster in made.clusters)
    caps = (each.max_hourly_cost for each in settings if each.max_hourly_cost is not None)
    given = {file.spec.name: file.given_secrets for file in specs}
    made = msgspec.structs.replace(made, clusters=tuple(clusters), given_secrets=given)
    return guards.with_cap(made, min(caps, default=None) if max_hourly_cost is None else max_hourly_cost)


def plan_stored(names: Sequence[str], mode: Mode, address: str | None, *, refresh: bool) -> Plan:
    return gather.plan_stored(names, mode, address, _live_view if refresh else None)


def apply(
    plan: Plan,
    *,
    allow_destroy: bool = False,
    allow_interrupt: bool = False,
    allow_overwrite: bool = False,
    detach: bool = False,
    retry_until_up: bool = False,
    abandon_uploads: bool = False,
    keep_unreachable: bool = False,
    lock_timeout: float = 0.0,
    on_event: "Report | None" = None,
) -> list["Outcome"]:
    """Does what the plan shows, or raises MusterError, which ends with what still bills.

    `on_event` is called from several threads.
    """
    from muster.engine.apply import bills
    from muster.engine.apply.options import Options
    from muster.engine.apply.runner import apply_plan

    options = Options(detach, retry_until_up, abandon_uploads, lock_timeout, allow_overwrite, keep_unreachable)
    with bills.reported_on_failure(Store(plan.state), plan.names):
        raise_errors(missing_consent(plan, allow_destroy=allow_destroy, allow_interrupt=allow_interrupt))
        return apply_plan(plan, on_event or (lambda event: None), options)


def missing_consent(plan: Plan, *, allow_destroy: bool, allow_interrupt: bool) -> Iterable[Diagnostic]:
    """Asking for `destroy` or `stop` is consent in itself. Deleting a file is not."""
    unasked = (cluster for cluster in plan.clusters if cluster.mode == "apply" or cluster.orphaned)
    changes = [change for cluster in unasked for change in cluster.changes]
    for allowed, risk, summary, flag in (
        (allow_destroy, "loses_disk", "This would lose a disk", "--allow-destroy"),
        (allow_interrupt, "interrupts_job", "This would interrupt a running job", "--allow-interrupt"),
    ):
        if not allowed and (risky := [change.address for change in changes if risk in change.risks]):
            yield error(summary, f"{listed(risky)}. Nothing was changed.", f"Pass {flag}, or apply a saved plan.")


def _live_view(store: Store, state: ClusterState) -> tuple[ClusterState, Sequence[Diagnostic]]:
    from muster.engine.observe.live import observe

    return observe(store, state).state, ()


def _surveyed(store: Store, state: ClusterState) -> tuple[ClusterState, Sequence[Diagnostic]]:
    """A node that cannot be seen is a warning here: the repair may be what brings it back."""
    from muster.engine.observe.survey import survey

    found = survey(store, state)
    return found.state, [msgspec.structs.replace(diagnostic, severity="warning") for diagnostic in found.diagnostics]
