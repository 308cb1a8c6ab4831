"""Forgetting a cluster: once it is destroyed or, for `destroy --purge`, when its cloud will not let go of it."""

from msgspec.structs import replace

from muster.engine.nodes import footprint, openssh, sync_records
from muster.engine.state import purged_clusters
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import Diagnostic, MusterError, error, failure, warning
from muster.schemas.spec import ClusterSpec
from muster.stacks import registry
from muster.stacks.errors import CloudError
from muster.stacks.transient_errors import may_be_transient


def forget_cluster(transaction: Transaction, *, purged: bool = False) -> None:
    """Removes the cluster from the store, and what this machine keeps for it."""
    openssh.remove_config(transaction.state.lineage)
    sync_records.delete_cached(transaction.state.lineage)
    transaction.forget(purged=purged)


def is_hopeless(problem: MusterError) -> bool:
    """Whether a failed destroy is a reason to purge. A missing login, an outage, a lock or a busy cloud is not."""
    return isinstance(problem, CloudError) and problem.kind == "permanent" and not may_be_transient(problem)


def forget(store: Store, name: str, cause: MusterError, planned: ClusterSpec | None = None) -> Diagnostic:
    """Frees the name, and keeps all that a later destroy needs. Returns the list of what may be left."""
    with Transaction(store, name, "purge") as transaction:
        state = transaction.current
        if not state or (planned and state.spec != planned):
            raise failure("The plan is stale", f"{name} has changed since it was made.", "Plan again.")
        if purged_clusters.holds(store, state):
            fix = f"Fix that and destroy it, or drop its keys for good: {purged_clusters.forget_command(name, store)}"
            raise MusterError(*cause.diagnostics, error("Not forgotten", f"This is the last copy of {name}.", fix))
        kept_in = purged_clusters.keep(store, state)
        forget_cluster(transaction, purged=True)
    later = f"Its keys are kept. To destroy it later: {purged_clusters.destroy_command(name, kept_in)}"
    catalog = registry.open_catalog(state.cloud)
    if shared := [member for member in state.members if catalog.capabilities(member.machine.shape).is_shared]:
        left_behind = footprint.left_behind(state, shared, cause)
        return replace(left_behind, detail=f"{left_behind.detail}\n{later}")
    left = [f"{m.address(state.name)}: {m.id or 'perhaps made, and never recorded'}" for m in state.machines]
    left += [f"{state.name}.{resource.name}" for resource in state.resources]
    why = cause.diagnostics[0]
    detail = f"{why.summary}: {why.detail} So {state.name} is forgotten. These may be left in {state.site}, and bill:"
    labels = f"Their names or labels hold the lineage, {state.lineage}."
    return warning("Purged, not destroyed", "\n".join([detail, *left]), f"{labels} {later}")
