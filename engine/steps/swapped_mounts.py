"""Finds the mounts that change between a file and a folder, which a container cannot follow.

A folder is bound when the container is made, and a file is copied in. So only a new container shows the other kind.
"""

from muster.engine.changes import RunChange
from muster.engine.state.model import Manifest, Member
from muster.engine.state.step_fingerprints import container_targets
from muster.engine.steps.planning import Planning, script_of
from muster.schemas.diagnostics import failure


def swapped_mounts(planning: Planning, members: list[Member]) -> dict[int, str]:
    """Returns such a target for each rank that has one. Raises unless the plan repeats what a new container lacks."""
    if not (state := planning.state):
        return {}
    outdated = [member for member in members if member.host.files != planning.files_fingerprint]
    by_files = {
        key: _first_swapped(planning, state.manifests.get(key or "", state.applied_files))
        for key in {member.host.files for member in outdated}
    }
    swapped = {}
    for member in outdated:
        if target := by_files[member.host.files]:
            if not _repeats_scripts(planning, member):
                detail = f"{target} changes between a file and a folder, which takes a new container."
                detail += " The scripts would have to run again in it, and they do not watch that path."
                first = "setup" if script_of(planning.spec, member.machine.group, "setup") else "run"
                raise failure("The container must be replaced", detail, f"Apply with --rerun {first} --allow-destroy.")
            swapped[member.rank] = target
    return swapped


def _first_swapped(planning: Planning, old: Manifest) -> str | None:
    new, targets = planning.files, container_targets(planning.spec)
    if "~" in targets:  # what is at the top of the home is bound or copied one by one
        targets += sorted(path for path in {*old, *new} if path.startswith("~/") and path.count("/") == 1)
    for target in targets:
        if (target in old) != (target in new):
            as_folder = new if target in old else old
            if any(path.startswith(f"{target}/") for path in as_folder):
                return target
    return None


def _repeats_scripts(planning: Planning, member: Member) -> bool:
    planned = {
        change.type
        for change in planning.later_changes
        if member.rank in change.ranks and not (isinstance(change, RunChange) and change.start == "resume")
    }
    needed: set[str] = {kind for kind in ("setup", "start") if script_of(planning.spec, member.machine.group, kind)}
    if planning.state and planning.state.job and planning.state.job.live:
        needed.add("run")
    return needed <= planned
