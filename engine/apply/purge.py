"""Forgetting a cluster: once it is destroyed or, for `destroy --purge`, when its cloud will not let go of it."""

from muster.engine.plan.model import ClusterPlan
from muster.engine.remote import openssh, sync_records, tenancy
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import Diagnostic, MusterError, failure, warning
from muster.stacks.backend import CloudError, NoAccess


def forget_cluster(transaction: Transaction) -> None:
    """In the store, and in what this machine keeps for it."""
    openssh.remove_config(transaction.state.lineage)
    sync_records.forget(transaction.state.lineage)
    transaction.forget()


def is_hopeless(problem: MusterError) -> bool:
    """A lock, a pending upload or a busy cloud passes by itself, so none is a reason to forget a cluster."""
    return isinstance(problem, NoAccess) or (isinstance(problem, CloudError) and problem.kind == "permanent")


def forget(store: Store, plan: ClusterPlan, cause: MusterError) -> Diagnostic:
    """Returns the list of what may be left."""
    with Transaction(store, plan.name, "purge") as transaction:
        state = transaction.current
        if not state or state.spec != plan.spec:
            raise failure("The plan is stale", f"{plan.name} has changed since it was made.", "Plan again.")
        forget_cluster(transaction)
    if borrowed := [member for member in state.members if member.machine.shape.borrowed]:
        return tenancy.left_behind(state, borrowed, cause)
    left = [f"{m.address(state.name)}: {m.id or 'perhaps made, and never recorded'}" for m in state.machines]
    left += [f"{state.name}.{resource.name}" for resource in state.resources]
    why = cause.diagnostics[0]
    detail = f"{why.summary}: {why.detail} So {state.name} is forgotten. These may be left in {state.site}, and bill:"
    fix = f"Delete them by hand. Their names or labels hold the lineage, {state.lineage}."
    return warning("Purged, not destroyed", "\n".join([detail, *left]), fix)
