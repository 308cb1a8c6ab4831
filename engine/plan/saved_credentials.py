"""Migrates saved plans of older releases, which held credentials among the envs, in scripts and in settings."""

from typing import Any

from msgspec.structs import replace

from muster.engine.plan.model import Change, ClusterPlan
from muster.engine.state.credentials import Migration
from muster.engine.state.machine_settings import edit_candidates, edit_endpoints, edit_shapes
from muster.engine.state.model import HOST_SCRIPTS, members_of
from muster.schemas.inferred_secrets import split_envs
from muster.schemas.machine_settings import Edit, edit_fields, edit_spec, hiding
from muster.schemas.placeholders import with_placeholders

_SHOW_SPEC_TEXT = ("ready", "container", "run", *HOST_SCRIPTS)


def migrate_plan(plan: ClusterPlan) -> tuple[ClusterPlan, dict[str, str]]:
    """Returns the plan without credentials, and the values that it needs to be applied."""
    plan, in_settings = _with_settings_hidden(plan)
    migration = Migration(plan.spec, plan.machines, filter(None, [plan.setup, *plan.scripts.values()]))
    needed = migration.values | in_settings
    changes = tuple(map(_change, plan.changes))  # whose `before` may hold some that the spec no longer has
    if not needed and changes == plan.changes:
        return plan, {}
    clean = replace(
        plan,
        spec=migration.spec,
        changes=changes,
        machines=migration.machines(plan.machines),
        setup=plan.setup and migration.inputs(plan.setup),
        run=plan.run and migration.inputs(plan.run),
        scripts={key: migration.inputs(inputs) for key, inputs in plan.scripts.items()},
    )
    if plan.mode != "destroy" and _keeps_unknown_steps(plan, migration):
        clean = replace(clean, basis="stale")  # applying it would make those steps look undone
    return clean, needed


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


def _change_with_settings_hidden(change: Change, hide: Edit) -> Change:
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


def _change(change: Change) -> Change:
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
