"""What `state history` prints."""

from collections.abc import Iterator

from msgspec import Struct

from muster.engine.state.model import ClusterState, JobStatus
from muster.engine.state.repair import Entry
from muster.engine.views.reports import Report
from muster.engine.views.text import table


class StoredDocument(Struct):
    lineage: str
    serial: int
    updated_at: str
    updated_by: str
    nodes: int
    running_nodes: int
    job_number: int | None
    job_status: JobStatus | None
    unfinished: list[str]  # addresses that were being changed


class HistoryEntry(Struct):
    entry: str
    current: bool
    document: StoredDocument | None  # null if it is damaged


class HistoryReport(Report, kw_only=True):
    """Oldest first."""

    cluster: str
    entries: list[HistoryEntry]


def history_report(name: str, entries: list[Entry], current: ClusterState | None) -> HistoryReport:
    rows = [
        HistoryEntry(entry.name, entry.state == current, _summary(entry.state))
        if entry.state
        else HistoryEntry(entry.name, False, None)
        for entry in entries
    ]
    return HistoryReport(cluster=name, entries=rows, diagnostics=[])


def _summary(state: ClusterState) -> StoredDocument:
    members, job = state.members, state.job
    return StoredDocument(
        lineage=state.lineage,
        serial=state.serial,
        updated_at=state.updated_at,
        updated_by=state.updated_by,
        nodes=len(members),
        running_nodes=sum(member.running for member in members),
        job_number=job.number if job else None,
        job_status=job.status if job else None,
        unfinished=sorted(state.in_progress),
    )


def history_lines(report: HistoryReport) -> Iterator[str]:
    rows: list[tuple[object, ...]] = [("ENTRY", "SERIAL", "LINEAGE", "UPDATED", "BY", "RUNNING", "JOB", "")]
    for entry in report.entries:
        if not (d := entry.document):
            rows.append((entry.entry, *[None] * 6, "damaged"))
            continue
        job = f"{d.job_number} {d.job_status}" if d.job_status else None
        notes = ", ".join(["current"] * entry.current + ["changing machines"] * bool(d.unfinished))
        nodes = f"{d.running_nodes}/{d.nodes}"
        rows.append((entry.entry, d.serial, d.lineage[:8], d.updated_at, d.updated_by, nodes, job, notes))
    yield from table(rows)
