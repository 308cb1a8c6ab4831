"""Stores what was observed, for the commands that are to leave a record of it."""

import contextlib

import msgspec
from msgspec.structs import replace

from muster.engine.observe.live import Observation, observe
from muster.engine.state.lock import RECORDING, Locked
from muster.engine.state.model import ClusterState, Job
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.schemas.credentials import redacted
from muster.schemas.placeholders import PREFIX


def store_observation(transaction: Transaction, seen: Observation) -> None:
    if seen.tails and seen.state.job:
        tails = seen.tails
        if PREFIX in seen.state.job.inputs.script:  # a job that release 0.1.0 started has no mask for what was typed
            tails = [redacted(tail) for tail in tails]
        transaction.put(f"logs/{seen.state.job.step_id}.json", msgspec.json.encode(tails))
    transaction.save(seen.state)


def store_job(transaction: Transaction, job: Job, tails: list[str]) -> None:
    store_observation(transaction, Observation(replace(transaction.state, job=job), tails))


def record_job(store: Store, state: ClusterState, job: Job, tails: list[str]) -> None:
    """Notes a job's end, unless another command has the lock or has moved on: the nodes keep it too."""
    with contextlib.suppress(Locked), Transaction(store, state.name, RECORDING) as transaction:
        current = transaction.current
        stored = current.job if current and current.lineage == state.lineage else None
        if not stored or stored.number != job.number:
            return
        if stored.live or stored.status == "ended" or (stored.may_have_exited and job.has_exited):
            store_job(transaction, job, tails)


def record(store: Store, name: str) -> None:
    """Stores the live view, unless another command has the lock."""
    with contextlib.suppress(Locked), Transaction(store, name, "refresh") as transaction:
        if transaction.current:
            store_observation(transaction, observe(store, transaction.state))


def refreshed(store: Store, state: ClusterState) -> Observation:
    """The live view. Of all that it finds, only a job's end is stored, and autostop's work."""
    seen = observe(store, state)
    if seen.state.autostopped and not state.autostopped:  # while the cloud still says who stopped the machines
        record(store, state.name)
    if seen.tails and seen.state.job:
        record_job(store, state, seen.state.job, seen.tails)
    return seen
