"""Makes the reports from plans, states and findings."""

from collections.abc import Iterable

from muster.engine.plan.model import Change, ClusterPlan, Plan
from muster.engine.state.lock import now
from muster.engine.state.model import ClusterState, members_of
from muster.engine.views.reports import (
    ClusterStatus,
    Cost,
    Difference,
    DriftReport,
    Finding,
    JobReport,
    Message,
    NodeStatus,
    Offered,
    OffersReport,
    Place,
    PlannedCluster,
    PlanReport,
    ResourceChange,
    ValidatedCluster,
    ValidateReport,
)
from muster.schemas.diagnostics import Diagnostic, has_errors
from muster.schemas.spec import ClusterSpec
from muster.stacks.machines import HOURS_A_MONTH, Deviation
from muster.stacks.pricing.offers import Offer


def offers_report(found: Iterable[tuple[str, Offer]]) -> OffersReport:
    rows = [
        Offered(
            cloud, o.machine.name, o.machine.accelerators, o.machine.cpus, o.machine.memory, o.region, o.spot, o.price
        )
        for cloud, o in found
    ]
    return OffersReport(offers=rows, diagnostics=[])


def drift_report(surveys: list[tuple[str, list[Deviation]]], diagnostics: list[Diagnostic]) -> DriftReport:
    findings = [
        Finding(off.subject, name, off.kind, off.expected, off.actual, off.hourly_cost)
        for name, found in surveys
        for off in found
    ]
    return DriftReport(checked=[name for name, _ in surveys], findings=findings, diagnostics=messages(diagnostics))


def messages(diagnostics: Iterable[Diagnostic]) -> list[Message]:
    return [Message(d.severity, d.summary, d.detail, d.fix, d.file, d.line, d.column) for d in diagnostics]


def validate_report(specs: Iterable[tuple[ClusterSpec, str | None]], diagnostics: list[Diagnostic]) -> ValidateReport:
    clusters = []
    for spec, cloud in specs:
        first, *others = (choice.accelerators for choice in spec.groups[0].choices)
        clusters.append(ValidatedCluster(spec.name, cloud, spec.num_nodes, first, others))
    return ValidateReport(valid=not has_errors(diagnostics), clusters=clusters, diagnostics=messages(diagnostics))


def plan_report(plan: Plan) -> PlanReport:
    return PlanReport(
        clusters=[_planned(cluster) for cluster in plan.clusters],
        resource_changes=[_changed(cluster.name, change) for cluster in plan.clusters for change in cluster.changes],
        diagnostics=messages(plan.diagnostics),
    )


def _planned(plan: ClusterPlan) -> PlannedCluster:
    head = plan.spec.groups[0].name
    places = [
        Place(
            place.site.region,
            place.site.zone,
            shape.instance_type,
            bool(shape.attributes.get("use_spot")),
            shape.hourly_cost,
        )
        for place in plan.candidates
        if (shape := place.shapes.get(head))
    ]
    return PlannedCluster(
        name=plan.name,
        cloud=plan.cloud,
        region=plan.candidates[0].site.region,
        num_nodes=len(list(members_of(plan.machines))),
        instance_type=plan.machines[0].shape.instance_type if plan.machines else None,
        hourly_cost=Cost(plan.cost_before, plan.cost_after),
        monthly_cost=Cost(*(cost and round(cost * HOURS_A_MONTH, 2) for cost in (plan.cost_before, plan.cost_after))),
        places=places,
        held=list(plan.held),
    )


def _changed(cluster: str, change: Change) -> ResourceChange:
    difference = Difference(["update"], change.before, change.after)
    if change.action == "replace":
        difference.actions = ["delete", "create"]
    elif change.before is None or change.after is None:
        difference.actions = ["delete" if change.after is None else "create"]
    ranks, risks = list(change.ranks), list(change.risks)
    return ResourceChange(change.address, cluster, change.type, change.action, change.reason, ranks, risks, difference)


def cluster_status(state: ClusterState, locked_by: str | None) -> ClusterStatus:
    nodes = []
    for member in state.members:
        machine, endpoint = member.machine, member.host.endpoint
        nodes.append(
            NodeStatus(
                rank=member.rank,
                id=f"{state.lineage[:8]}-{member.id}",
                resource=machine.address(state.name),
                power=machine.power if machine.id else "absent",
                address=endpoint.address if endpoint else None,
                port=endpoint.port if endpoint else None,
                instance_type=machine.shape.instance_type,
                machine_id=machine.id,
                fault=machine.fault,
            )
        )
    job = state.job
    return ClusterStatus(
        name=state.name,
        cloud=state.cloud,
        region=state.site.region,
        zone=state.site.zone,
        file=state.origin.file,
        lineage=state.lineage,
        serial=state.serial,
        updated_at=state.updated_at,
        updated_by=state.updated_by,
        locked_by=locked_by,
        nodes=nodes,
        job=JobReport(job.number, job.task_id, job.status, job.started_at, job.ended_at, job.failed_rank, job.exit_code)
        if job
        else None,
        applied_by=state.applied.by if state.applied else None,
        applied_at=state.applied.at if state.applied else None,
        commit=state.applied.commit if state.applied else None,
        hourly_cost=state.hourly_cost,
        spent=round(state.spent_by(now()), 2),
        autostopped=state.autostopped,
        parked=[machine.address(state.name) for machine in state.machines if machine.standby],
    )
