"""What state says about the machines, before and after Pulumi."""

from collections.abc import Callable

from msgspec.structs import replace

from muster.engine.apply import checkpoints
from muster.engine.apply.verification import SETTLING_PAUSES
from muster.engine.plan.model import ClusterPlan
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.model import Machine
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import failure, listed
from muster.stacks.machines import leftovers
from muster.stacks.provider import Backend


def store_intent(transaction: Transaction, plan: ClusterPlan, machines: tuple[Machine, ...]) -> None:
    """New machines are listed, without ids. Those that go or change stay as they are until Pulumi is done."""
    state = transaction.state
    existing = {(m.group, m.index): m for m in state.machines if m.id}
    planned = {(m.group, m.index): m for m in machines}
    order = dict.fromkeys([*((m.group, m.index) for m in state.machines), *planned])
    transaction.update(
        machines=tuple(machine for slot in order if (machine := existing.get(slot) or planned.get(slot))),
        in_progress={change.address: change.type for change in plan.changes if change.is_infrastructure},
        generation=max([state.generation, *(machine.generation for machine in machines)]),
    )


def store_result(
    transaction: Transaction,
    plan: ClusterPlan,
    machines: tuple[Machine, ...],
    backend: Backend,
    pause: Callable[[float], None],
    checkpoint_is_stale: bool = False,
) -> None:
    """Stores what the cloud has, not what Pulumi says. A planned change that did not happen is an error."""
    state = transaction.state

    def is_as_planned(found: Machine, planned: Machine) -> bool:
        if found.id is None:
            return plan.mode != "apply"
        return found.power == planned.power and (found.power == "stopped" or all(host.endpoint for host in found.hosts))

    checkpoint = checkpoints.read(transaction)
    for seconds in SETTLING_PAUSES:
        pause(seconds)
        live = backend.observe(state.identity)
        # A launch that failed may have left a twin with the same key. Only what Pulumi finished is taken in.
        twins = checkpoint.lacks(machine.id for machine in leftovers(state.identity, live))
        whole = [machine for machine in live if machine.id not in twins]
        done = with_live_machines(replace(state, machines=machines), whole, adopt=True)
        wrong = [a.address(plan.name) for a, b in zip(done.machines, machines, strict=True) if not is_as_planned(a, b)]
        if not wrong:
            break
    keys = {machine.key for machine in machines}
    cluster = state.identity
    ours = [*leftovers(cluster, live), *(machine for machine in live if machine.id in cluster.machines)]
    transaction.confirm()
    backend.remove(cluster, [machine for machine in ours if machine.key not in keys or machine.id in twins])
    host_keys = {member.id: member.host.host_key for member in state.members}
    done = done.with_hosts(
        {member.id: replace(member.host, host_key=host_keys.get(member.id)) for member in done.members}
    )
    in_progress = dict.fromkeys(wrong, "node")
    # What was uploaded went with its bucket.
    emptied = [off.value for off in state.deviations if off.kind == "bucket_gone"]
    uploaded = {url: signature for url, signature in state.uploaded.items() if url.split("/")[2] not in emptied}
    done = replace(done, deviations=(), uploaded=uploaded, resources=plan.resources, in_progress=in_progress)
    transaction.save(replace(done, checkpoint_is_stale=checkpoint_is_stale, established=True))
    if wrong:
        detail = f"Pulumi finished, but {listed(wrong)} is not as planned."
        raise failure("A planned change did not happen", detail, "Run the command again.")
