"""Stores the machines and the job as they were last seen, so that an offline plan knows of them. Never the drift."""

import contextlib

from muster.engine.jobs.records import record_outcome, save_outcome
from muster.engine.nodes.logins import Logins
from muster.engine.observe.live import observe
from muster.engine.observed import Observed
from muster.engine.state.lock import Locked
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction


def save_observed(transaction: Transaction, observed: Observed) -> None:
    if observed.tails and observed.state.job:
        save_outcome(transaction, observed.state.job, observed.tails)
    transaction.save(observed.state)


def record(store: Store, name: str, logins: Logins | None = None) -> None:
    """Observes a cluster and stores it, unless another command has the lock."""
    with contextlib.suppress(Locked), Transaction(store, name, "refresh") as transaction:
        if transaction.current:
            save_observed(transaction, observe(store, transaction.state, logins))


def refreshed(store: Store, state: ClusterState, logins: Logins | None = None) -> Observed:
    """Observes a cluster, and stores only a job's end and an autostop."""
    observed = observe(store, state, logins)
    if observed.state.autostopped and not state.autostopped:  # while the cloud still says who stopped the machines
        record(store, state.name, logins)
    if observed.tails and observed.state.job:
        record_outcome(store, state.name, observed.state.job, observed.tails)
    return observed
