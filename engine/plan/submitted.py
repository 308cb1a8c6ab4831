"""Marks the changes that would end submitted jobs. Those are no part of a plan's basis, and never make it stale."""

from collections.abc import Sequence

from msgspec.structs import replace

from muster.engine.changes import Change
from muster.engine.plans import ClusterPlan
from muster.engine.state.ledger import Entry
from muster.engine.state.model import ClusterState
from muster.schemas.diagnostics import Diagnostic, listed, warning


def ends_submitted_jobs(plan: ClusterPlan, state: ClusterState) -> bool:
    return any(_ends_them(change, plan, state) for change in plan.changes)


def _ends_them(change: Change, plan: ClusterPlan, state: ClusterState) -> bool:
    if change.type == "container":
        return any(member.host.container for member in state.members if member.rank in change.ranks)
    return change.disrupts or (change.type == "mount" and plan.spec.drops_mounts_of(state.spec))


def with_risks(plan: ClusterPlan, state: ClusterState, jobs: Sequence[Entry]) -> tuple[ClusterPlan, list[Diagnostic]]:
    """Returns the plan with the risk to these jobs, and a warning that names them."""
    if not jobs:
        return plan, []
    changes = (
        replace(change, risks=(*change.risks, "interrupts_job"))
        if _ends_them(change, plan, state) and "interrupts_job" not in change.risks
        else change
        for change in plan.changes
    )
    detail = f"This ends job {listed((job.number for job in jobs), most=10)} of {state.name}, running or waiting."
    return replace(plan, changes=tuple(changes)), [
        warning("Submitted jobs would end", detail, f"See `muster jobs {state.name}`.")
    ]
