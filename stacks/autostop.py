"""Decides whether machines that can also stop are deleted when they power off, as `autostop: {down: true}` asks."""

from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, note
from muster.schemas.spec import ClusterSpec
from muster.stacks.machines import Shape
from muster.stacks.provider import Candidate, Catalog

_ATTRIBUTE = "at_power_off"
_DOWN = ("resources", "autostop", "down")


def deletes_itself(shape: Shape) -> bool:
    return _ATTRIBUTE in shape.attributes


def with_self_deletion(
    catalog: Catalog, candidate: Candidate, spec: ClusterSpec, current: Candidate | None, applied: ClusterSpec | None
) -> tuple[Candidate, list[Diagnostic]]:
    """Marks the shapes that are to delete themselves. The notes say why any other only stops."""
    if not (spec.autostop and spec.autostop.autostop_down):
        return candidate, []
    shapes, notes = dict(candidate.shapes), []
    for group, shape in candidate.shapes.items():
        if not (catalog.capabilities(shape).can_stop and catalog.power_off_command(shape)):
            continue
        old = current.shapes.get(group) if current else None
        is_kept = old and "replace" not in catalog.effects(old, shape).values()
        if reason := _why_only_stop(spec, applied, old if is_kept else None):
            notes.append(note("Autostop only stops the machines", *reason, at=_DOWN))
        else:
            shapes[group] = replace(shape, attributes=shape.attributes | {_ATTRIBUTE: "delete"})
    return replace(candidate, shapes=shapes), notes


def _why_only_stop(spec: ClusterSpec, applied: ClusterSpec | None, existing: Shape | None) -> tuple[str, str] | None:
    """Returns the reason and its remedy, if there is one."""
    if spec.artifacts:
        return "Their disks may hold artifacts that have not been fetched.", "Send those to a bucket, or use teardown."
    if spec.protect:
        return "`protect` keeps their disks.", "To have them deleted, remove it."
    # An earlier release only stopped them, and an upgrade alone must not put their disks at stake.
    is_as_applied = applied and not applied.artifacts and _settings(applied) == _settings(spec)
    if existing and not deletes_itself(existing) and is_as_applied:
        return "They were set up to keep their disks, which bill.", "To have them deleted, change any autostop setting."
    return None


def _settings(spec: ClusterSpec) -> object:
    wanted = spec.autostop
    return wanted and (wanted.idle_minutes, wanted.autostop_down, wanted.autostop_waits_for)
