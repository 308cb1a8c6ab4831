"""`muster drift`: many clusters' surveys, and the warnings that go with them."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from muster.engine.nodes.fleet import in_parallel
from muster.engine.observe.survey import Survey, survey
from muster.engine.plan import gather
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, counted, error, failure, note, warning
from muster.schemas.loader import load_specs
from muster.schemas.spec import Overrides

_SIDE_BY_SIDE = 8


def survey_all(store: Store, names: Sequence[str]) -> tuple[list[Survey], list[Diagnostic]]:
    gate = threading.Semaphore(_SIDE_BY_SIDE)

    def look(name: str) -> Survey:
        with gate:
            stored = store.require(name)
            store.wait_until_free(name, 0)
            found = survey(store, stored)
            # What an apply does meanwhile would read as drift.
            store.wait_until_free(name, 0)
            if found.findings and store.require(name).basis() != stored.basis():
                raise failure("The cluster changed", f"{name} was changed while muster looked.", "Look again.")
            return found

    surveys, diagnostics = [], []
    for name, result in zip(names, in_parallel(names, look), strict=True):
        if isinstance(result, MusterError):
            diagnostics += [*result.diagnostics, error("Not checked", f"muster could not look at {name}.")]
        else:
            surveys.append(result)
            diagnostics += [*result.diagnostics, *_idleness(result)]
    return surveys, list(dict.fromkeys(diagnostics))


def _idleness(found: Survey) -> Iterator[Diagnostic]:
    state = found.state
    if state.autostopped:
        yield note("Stopped by autostop", f"{state.name} was idle. The next change starts it again.")
        if state.job and state.job.status == "ended":
            yield warning(
                "Outcome unknown", f"Only the disks of {state.name} know how its job ended.", "Start it to see."
            )
    elif found.idle_seconds and state.hourly_cost != 0 and not state.spec.autostop:
        cost = "an unknown price" if state.hourly_cost is None else f"${state.hourly_cost:,.2f} an hour"
        hours, minutes = divmod(found.idle_seconds // 60, 60)
        detail = f"{state.name} has had no job for {f'{hours} h ' * bool(hours)}{minutes} min, at {cost}."
        yield warning("Machines are idle", detail, f"Run `muster stop {state.name}`, or set resources.autostop.")


def unapplied(
    store: Store, files: Sequence[Path], states: Sequence[ClusterState], abandoned: Sequence[ClusterState]
) -> Iterator[Diagnostic]:
    """Specs that differ from what was last applied, and clusters whose spec has gone."""
    for orphan in abandoned:
        detail = f"{orphan.origin.file} is gone, and {orphan.name} still exists."
        yield warning("Spec not applied", detail, "Apply the folder, to destroy it.")
    by_name = {state.name: state for state in states}
    for path in files:
        try:
            specs, _ = load_specs([path], Overrides())
            plans = gather.plan_specs(specs, store.address).clusters
        except MusterError:
            plans = ()
        if not plans:
            detail = "It does not plan as it stands, so muster cannot tell whether it was applied."
            yield replace(warning("Spec not compared", detail, "See why with `muster plan`."), file=str(path))
        for plan in plans:
            state = by_name.get(plan.name)
            # `muster stop` is no reason to nag.
            spec = replace(plan.spec, power="stopped") if state and state.spec.power == "stopped" else plan.spec
            differs = not state or spec != state.spec or (plan.files != state.files and plan.change("sync"))
            if differs and plan.changes:
                detail = f"{plan.name} differs from it by {counted(len(plan.changes), 'change')}."
                yield replace(warning("Spec not applied", detail, "Apply it, or revert it."), file=str(path))
