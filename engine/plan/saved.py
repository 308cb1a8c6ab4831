"""Saved plans. One holds no secret, and no absolute path of its own."""

import os
from pathlib import Path
from typing import TypedDict

from msgspec import Struct, convert, json

from muster.engine.files import file_tree
from muster.engine.files.scanning import scan
from muster.engine.plan.model import ClusterPlan, Plan
from muster.engine.plan.saved_credentials import migrate_plan
from muster.engine.state import documents, validation
from muster.schemas.diagnostics import Diagnostic, MusterError, error

FORMAT_VERSION = 1


class _SavedPlan(Struct, frozen=True, tag_field="kind", tag="muster-plan", forbid_unknown_fields=True):
    format_version: int
    state: str | None
    spec_paths: dict[str, str]
    clusters: tuple[ClusterPlan, ...]
    diagnostics: tuple[Diagnostic, ...]


class _Synced(TypedDict):
    added: list[str]
    changed: list[str]
    removed: list[str]


def _check(saved: _SavedPlan) -> None:
    validation.require("\0" not in "".join((saved.state or "", *saved.spec_paths.values())), "A path holds a NUL")
    for cluster in saved.clusters:
        validation.check_cluster(cluster.spec, cluster.origin, cluster.machines)
        validation.require(cluster.candidates, f"{cluster.name} has no `candidates`")
        for change in cluster.changes:
            for side in filter(None, (change.before, change.after)):
                convert(side.get("accelerators", {}), dict[str, int])
            if change.type == "sync":
                convert(change.after, _Synced)


def is_saved_plan(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return file_tree.starts_a_saved_plan(stream.peek())


def write_plan(plan: Plan, path: Path) -> None:
    if path.resolve() in {spec.resolve() for spec in plan.spec_paths.values()}:
        raise MusterError(error("Cannot save the plan", "That is the spec.", "Give --out a new file.", file=str(path)))
    paths = {name: os.path.relpath(spec) for name, spec in plan.spec_paths.items()}
    draft = documents.encode(_SavedPlan(FORMAT_VERSION, plan.state, paths, plan.clusters, plan.diagnostics))
    path.write_bytes(documents.encode(json.decode(draft, type=_SavedPlan)))  # so that 0 and 0.0 give equal bytes


def read_plan(path: Path) -> Plan:
    fix = "Make a new one with `muster plan --out`."
    saved = documents.decode(
        path.read_bytes(), _SavedPlan, newest=FORMAT_VERSION, file=str(path), what="plan", fix=fix, check=_check
    )
    paths = {name: Path(spec) for name, spec in saved.spec_paths.items()}
    migrated = [migrate_plan(plan) for plan in saved.clusters]
    clusters, given = tuple(plan for plan, _ in migrated), {plan.name: values for plan, values in migrated}
    return Plan(clusters, saved.diagnostics, saved.state, paths, given_secrets=given)


def tree_for(plan: Plan, cluster: ClusterPlan) -> file_tree.FileTree | None:
    """The local files as they are now, for a plan that read any."""
    if cluster.files is None or cluster.uses_snapshot:
        return None
    known = plan.trees.get(cluster.name)
    return known or scan(cluster.spec, plan.spec_paths.get(cluster.name), cluster.origin.among_specs)
