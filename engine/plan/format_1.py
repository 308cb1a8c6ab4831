"""Migrates saved plans of format 1.

Their changes were of one type, with what apply needed beside them. They also held drift in their hosts' records, and
credentials among the envs, in scripts and in settings.
"""

from typing import Any

from msgspec import Struct, ValidationError, convert
from msgspec.structs import astuple, replace

from muster.engine.changes import AnyChange, Change, CloudChange, RunChange, ScriptChange, SettingsChange, StepChange
from muster.engine.plans import ClusterPlan
from muster.engine.state.credentials import Migration
from muster.engine.state.decoding import without_drift
from muster.engine.state.machine_settings import edit_candidates, edit_endpoints, edit_shapes
from muster.engine.state.model import HOST_SCRIPTS, StepInputs, members_of
from muster.schemas.inferred_secrets import split_envs
from muster.schemas.machine_settings import Edit, edit_fields, edit_spec, hiding
from muster.schemas.placeholders import with_placeholders

_SHOW_SPEC_TEXT = ("ready", "container", "run", *HOST_SCRIPTS)
_OTHER_STEPS = ("access", "ready", "checkout", "sync", "mount", "container", "run")


class _Moved(Struct):
    """The fields that are now in the changes, or follow from them."""

    changes: tuple[Change, ...]
    setup: StepInputs | None = None
    run: StepInputs | None = None
    scripts: dict[str, StepInputs] = {}  # a service's, by GROUP/KIND
    resumes_job: bool = False
    rechecks_job: bool = False
    resends_files: bool = False
    uses_kept_files: bool = False  # it follows from the other fields


def migrate_plan(fields: dict[str, Any]) -> tuple[ClusterPlan, dict[str, str]]:
    """Returns the plan without credentials, and the values that it needs to be applied."""
    moved = convert({name: fields.pop(name) for name in _Moved.__struct_fields__ if name in fields}, _Moved)
    plan = convert(without_drift(fields) | {"changes": []}, ClusterPlan)
    typed = tuple(_typed(change, moved, plan) for change in moved.changes)
    plan, in_settings = _with_settings_hidden(replace(plan, changes=typed))
    migration = Migration(plan.spec, plan.machines, filter(None, [moved.setup, *moved.scripts.values()]))
    needed = migration.values | in_settings
    # A change's `before` may hold credentials that the spec no longer has.
    changes = tuple(_without_credentials(change, migration) for change in plan.changes)
    if not needed and changes == plan.changes:
        return plan, {}
    clean = replace(plan, spec=migration.spec, changes=changes, machines=migration.machines(plan.machines))
    if plan.mode != "destroy" and _keeps_unknown_steps(plan, migration):
        clean = replace(clean, basis="stale")  # applying it would make those steps look undone
    return clean, needed


def _typed(change: Change, moved: _Moved, plan: ClusterPlan) -> AnyChange:
    shown = astuple(change)
    if change.type == "run" and moved.run:
        run = RunChange(*shown, inputs=moved.run)
        if moved.resumes_job:
            return replace(run, start="resume")
        return replace(run, start="unless_finished") if moved.rechecks_job else run
    if change.type in HOST_SCRIPTS:
        group = next((m.machine.group for m in members_of(plan.machines) if m.rank in change.ranks), "")
        if not (inputs := moved.scripts.get(f"{group}/{change.type}", moved.setup)):
            raise ValidationError(f"{change.address} has no script")
        return ScriptChange(*shown, inputs=inputs)
    if change.type in _OTHER_STEPS:
        return replace(StepChange(*shown), forced=moved.resends_files and change.action == "sync")
    return SettingsChange(*shown) if change.type == "settings" else CloudChange(*shown)


def _with_settings_hidden(plan: ClusterPlan) -> tuple[ClusterPlan, dict[str, str]]:
    found: dict[str, str] = {}
    hide = hiding(found)
    spec, machines = edit_spec(plan.spec, hide), edit_shapes(plan.machines, hide)
    candidates = edit_candidates(plan.candidates, hide)
    changes = tuple(_change_with_settings_hidden(change, hide) for change in plan.changes)
    if not found:
        return plan, {}
    machines = edit_endpoints(machines, hide)
    return replace(plan, spec=spec, machines=machines, candidates=candidates, changes=changes), found


def _change_with_settings_hidden(change: AnyChange, hide: Edit) -> AnyChange:
    if change.type not in ("node", "settings"):
        return change
    before, after = (fields and edit_fields(fields, hide) for fields in (change.before, change.after))
    return replace(change, before=before, after=after)


def _keeps_unknown_steps(plan: ClusterPlan, migration: Migration) -> bool:
    """Whether its machines record a step that the plan neither describes nor repeats, as a plan to stop does."""
    repeated = {(change.type, rank) for change in plan.changes for rank in change.ranks}
    for member in members_of(plan.machines):
        for kind in HOST_SCRIPTS:
            record = getattr(member.host, kind)
            if record and not migration.knows_step(record.inputs) and (kind, member.rank) not in repeated:
                return any(change.is_infrastructure for change in plan.changes)
    return False


def _without_credentials(change: AnyChange, migration: Migration) -> AnyChange:
    if isinstance(change, ScriptChange):
        change = replace(change, inputs=migration.inputs(change.inputs))
    if change.type not in _SHOW_SPEC_TEXT:
        return change
    return replace(change, before=_fields(change.before), after=_fields(change.after))


def _fields(fields: dict[str, Any] | None) -> dict[str, Any] | None:
    if fields is None:
        return None
    envs, secrets = fields.get("envs"), fields.get("secrets")
    if isinstance(envs, dict) and isinstance(secrets, list):
        split = split_envs({name: str(value) for name, value in envs.items()}, tuple(map(str, secrets)), {})
        fields = fields | {"envs": split.envs, "secrets": list(split.secrets)}
    return {name: _hidden(value) for name, value in fields.items()}


def _hidden(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _hidden(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_hidden(inner) for inner in value]
    return with_placeholders(value, {}) if isinstance(value, str) else value
