"""The SSH phase of an apply: takes each host through the steps, in a task of its own and with no barrier."""

from muster.engine.apply.secrets import for_masking, with_those_on
from muster.engine.nodes.fleet import succeeded
from muster.engine.nodes.tasks import on_each
from muster.engine.plans import ClusterPlan
from muster.engine.steps import STEPS, step_of
from muster.engine.steps.step import Applying, HostApply
from muster.schemas.diagnostics import MusterError


def apply_steps(applying: Applying, *, have_nodes_moved: bool) -> None:
    """Makes the plan's step changes. A host that fails does not stop the others."""
    plan, transaction, nodes = applying.plan, applying.transaction, applying.fleet.nodes
    applying.fleet.report_to(applying.report)
    applying.changes = [change for change in plan.step_changes if not step_of(change).is_done_already(change, applying)]
    applying.secrets = with_those_on(nodes[0], plan, applying.changes, applying.secrets)
    applying.masks = for_masking(plan.spec, applying.secrets)
    job = transaction.state.job
    if have_nodes_moved or (applying.change("run") and job and job.live):  # a conflict must not cost the running job
        applying.transfer.check(nodes, must_answer=True)
    store_intent(applying)

    hosts = [
        HostApply(applying, node, member.host) for node, member in zip(nodes, transaction.state.members, strict=True)
    ]
    results: list[MusterError | None] = []
    for batch in _batches(hosts, plan):
        if not any(results):
            results += on_each(batch, _apply_on_host)
    applying.transfer.finish()
    transaction.stage(transaction.state.with_hosts({host.node.member.id: host.record for host in hosts}))
    succeeded(results)
    for step in STEPS:
        step.after_hosts(applying)


def store_intent(applying: Applying) -> None:
    for step in STEPS:
        step.before_hosts(applying)
    state = applying.transaction.state
    for step in STEPS:
        state = step.with_intent(state, applying)
    applying.transaction.save(state)


def _batches(hosts: list[HostApply], plan: ClusterPlan) -> list[list[HostApply]]:
    """Groups the hosts that go at once. A service's others join its head, and scripts that share files take turns."""
    if plan.shares_home and plan.change("setup"):
        return [[host] for host in hosts]
    return [hosts[:1], hosts[1:]] if plan.spec.is_service or plan.shares_home else [hosts]


def _apply_on_host(host: HostApply) -> None:
    host.node.hide(host.applying.masks.values())
    for step in STEPS:
        if change := host.changes.get(step.name):
            step.apply(change, host)
        else:
            step.prepare(host)
    host.node.flush()
