"""The lasting record of what a cluster has cost: a mark for each document that changed its rate, or who pays it.

Each mark has the running total, so one that is lost changes no total, but only how that is spread over its time.
"""

import contextlib

import msgspec
from msgspec.structs import replace

from muster.engine.state.lock import now
from muster.engine.state.model import ClusterState, hourly_cost
from muster.engine.state.store import Store, key_of
from muster.schemas.diagnostics import MusterError

FOLDER = "spending"


class Terms(msgspec.Struct, frozen=True):
    """What a cluster costs, and on whose account."""

    person: str
    labels: dict[str, str]
    rate: float = 0.0  # US dollars an hour, for the machines whose price is known
    unpriced: int = 0  # the other machines

    @property
    def is_free(self) -> bool:
        return not (self.rate or self.unpriced)


class Mark(msgspec.Struct, frozen=True, omit_defaults=True):
    """One moment of a cluster's life. Its terms hold until the next mark's."""

    name: str
    cloud: str
    lineage: str
    serial: int
    at: str
    spent: float
    terms: Terms
    last_seen_on: str | None = None  # if it had powered itself off, at some time between that and `at`
    purged: bool = False  # muster forgot it here, though its machines may have gone on


def terms_of(state: ClusterState) -> Terms:
    costs = [hourly_cost((machine,)) for machine in state.machines if machine.id]
    by = state.applied.by if state.applied else state.updated_by
    person = by.rpartition("@")[0] or by  # the host is left out, since CI has a new one each time
    rate = round(sum(cost or 0.0 for cost in costs), 4)
    return Terms(person, state.spec.first_choice.labels, rate, costs.count(None))


def mark_of(state: ClusterState, previous: ClusterState | None = None) -> Mark:
    mark = Mark(state.name, state.cloud, state.lineage, state.serial, state.updated_at, state.spent, terms_of(state))
    if previous and state.autostopped and not previous.autostopped:
        job_ended_at = previous.job.ended_at if previous.job else None
        return replace(mark, last_seen_on=max(previous.updated_at, job_ended_at or ""))
    return mark


def record_change(store: Store, previous: ClusterState | None, state: ClusterState) -> None:
    """Stores a mark if the document that was just written has other terms. A cluster that is free gets none."""
    before, after = terms_of(previous) if previous else None, terms_of(state)
    was_free = before is None or before.is_free
    if before != after and not (was_free and after.is_free):
        _write(store, mark_of(state, previous))


def record_end(store: Store, last: ClusterState, *, purged: bool) -> None:
    """Stores the mark of a cluster that has just left the store, unless it had ceased to bill before."""
    mark, moment = mark_of(last), now()
    if not mark.terms.is_free:
        free = replace(mark.terms, rate=0.0, unpriced=0)
        end = replace(mark, serial=last.serial + 1, at=moment, spent=last.spent_by(moment), terms=free, purged=purged)
        _write(store, end)


def _write(store: Store, mark: Mark) -> None:
    with contextlib.suppress(MusterError):  # an estimate is no reason to fail an apply
        key = key_of(mark.name, f"{FOLDER}/{mark.lineage}-{mark.serial}.json")
        store.blobs.write(key, msgspec.json.encode(mark))
