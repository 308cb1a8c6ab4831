"""Stores how a job has ended, with the ends of its logs."""

import contextlib

import msgspec

from muster.engine.state.blobs import Conflict
from muster.engine.state.decoding import decode_job, encode_job
from muster.engine.state.lock import RECORDING, Locked
from muster.engine.state.model import Job
from muster.engine.state.store import Store, job_item, key_of
from muster.engine.state.transaction import Transaction
from muster.schemas.credentials import redacted
from muster.schemas.diagnostics import MusterError
from muster.schemas.placeholders import PREFIX


def save_outcome(transaction: Transaction, job: Job, tails: list[str]) -> None:
    """Stores the outcome, for a command that holds the cluster's lock."""
    if tails:
        transaction.put(*_stored_tails(job, tails))
    transaction.save_job(job)


def record_outcome(store: Store, name: str, job: Job, tails: list[str]) -> None:
    """Stores the outcome without the cluster's lock, unless the record already has a later status."""
    key = key_of(name, job_item(job))
    document = store.decode_document(name, store.read_document(name))
    if document and document.job:  # as in format 1, so the document itself must be written
        with contextlib.suppress(Locked), Transaction(store, name, RECORDING) as transaction:
            if transaction.current and _is_newer(job, transaction.state.job):
                save_outcome(transaction, job, tails)
    elif document and document.run and document.run == job.as_started():
        content = store.blobs.read(key)
        stored = decode_job(content, document.run, store.blobs.describe(key))
        if not stored or _is_newer(job, stored):
            item, logs = _stored_tails(job, tails)
            store.blobs.write(key_of(name, item), logs)
            with contextlib.suppress(Conflict):  # the nodes keep the outcome too
                store.blobs.swap(key, content, encode_job(job))
            if not store.bucket:
                with contextlib.suppress(MusterError):  # a holder of the lock updates the safe copy itself
                    Transaction(store, name, RECORDING).close()


def _is_newer(job: Job, stored: Job | None) -> bool:
    if not stored or stored.as_started() != job.as_started():
        return False
    return stored.live or stored.status == "ended" or (stored.may_have_exited and job.has_exited)


def _stored_tails(job: Job, tails: list[str]) -> tuple[str, bytes]:
    if PREFIX in job.inputs.script:  # a job that release 0.1.0 started has no mask for what was typed
        tails = [redacted(tail) for tail in tails]
    return f"logs/{job.step_id}.json", msgspec.json.encode(tails)
