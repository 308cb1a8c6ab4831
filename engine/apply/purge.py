"""Forgetting a cluster: once it is destroyed or, for `destroy --purge`, when its cloud will not let go of it."""

from msgspec.structs import replace

from muster.engine.nodes import footprint, openssh, sync_records
from muster.engine.state import set_aside
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import Diagnostic, MusterError, error, failure, warning
from muster.schemas.spec import ClusterSpec
from muster.stacks.errors import CloudError
from muster.stacks.pulumi.transient_errors import may_pass


def forget_cluster(transaction: Transaction, *, purged: bool = False) -> None:
    """In the store, and in what this machine keeps for it."""
    openssh.remove_config(transaction.state.lineage)
    sync_records.forget(transaction.state.lineage)
    transaction.forget(purged=purged)


def is_hopeless(problem: MusterError) -> bool:
    """A missing login, a lost connection, a lock or a busy cloud can pass, so none is a reason to forget a cluster."""
    return isinstance(problem, CloudError) and problem.kind == "permanent" and not may_pass(problem)


def forget(store: Store, name: str, cause: MusterError, planned: ClusterSpec | None = None) -> Diagnostic:
    """Frees the name, and keeps all that a later destroy needs. Returns the list of what may be left."""
    with Transaction(store, name, "purge") as transaction:
        state = transaction.current
        if not state or (planned and state.spec != planned):
            raise failure("The plan is stale", f"{name} has changed since it was made.", "Plan again.")
        if set_aside.holds(store, state):
            fix = f"Mend that and destroy it, or drop its keys for good: {set_aside.forget_command(name, store)}"
            raise MusterError(*cause.diagnostics, error("Not forgotten", f"This is the last copy of {name}.", fix))
        kept_in = set_aside.keep(store, state)
        forget_cluster(transaction, purged=True)
    later = f"Its keys are kept. To destroy it later: {set_aside.destroy_command(name, kept_in)}"
    if borrowed := [member for member in state.members if member.machine.shape.borrowed]:
        left_behind = footprint.left_behind(state, borrowed, cause)
        return replace(left_behind, detail=f"{left_behind.detail}\n{later}")
    left = [f"{m.address(state.name)}: {m.id or 'perhaps made, and never recorded'}" for m in state.machines]
    left += [f"{state.name}.{resource.name}" for resource in state.resources]
    why = cause.diagnostics[0]
    detail = f"{why.summary}: {why.detail} So {state.name} is forgotten. These may be left in {state.site}, and bill:"
    labels = f"Their names or labels hold the lineage, {state.lineage}."
    return warning("Purged, not destroyed", "\n".join([detail, *left]), f"{labels} {later}")
