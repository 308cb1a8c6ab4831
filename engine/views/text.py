"""Messages and tables for people. They are drawn from the JSON reports, which keeps the two in step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from click import style

from muster.engine.api.reports import (
    ClusterStatus,
    DriftReport,
    HistoryReport,
    JobReport,
    Message,
    OffersReport,
    StatusReport,
    ValidateReport,
)
from muster.engine.views.inert import inert
from muster.schemas.diagnostics import counted, listed

_COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
_STANDINGS = {
    "stored": "in {}",
    "store_gone": "was in {}, which has gone. If the project has moved, run `muster status` there.",
    "purged": "purged, so its machines may still exist; kept in {}",
}


def message_lines(messages: Iterable[Message]) -> Iterator[str]:
    for message in messages:
        place = ":".join(str(part) for part in (message.file, message.line, message.column) if part)
        label = style(f"{message.severity}:", fg=_COLOURS[message.severity], bold=True)
        yield f"{inert(place) + ': ' if place else ''}{label} {message.summary}"
        first, *quoted = message.detail.split("\n")
        yield from [f"  {inert(first)}"] if first else []
        yield from (f"  | {inert(line)}" for line in quoted)
        yield from [f"  {inert(message.fix)}"] if message.fix else []


def table(rows: Sequence[Sequence[object]]) -> Iterator[str]:
    cells = [["-" if cell is None else inert(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def gpus(accelerators: Mapping[str, float]) -> str:
    return ", ".join(f"{name}:{count:g}" for name, count in accelerators.items())


def validate_lines(report: ValidateReport) -> Iterator[str]:
    for cluster in report.clusters:
        hardware = f" with {gpus(cluster.accelerators)}" if cluster.accelerators else ""
        cloud = f" on {cluster.cloud}" if cluster.cloud else ""
        yield f"{cluster.name} is valid: {counted(cluster.num_nodes, 'node')}{hardware}{cloud}."


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"


def offer_lines(report: OffersReport) -> Iterator[str]:
    rows = [
        (
            o.cloud,
            o.instance_type,
            gpus(o.accelerators) or None,
            f"{o.cpus:g}",
            f"{o.memory:g}",
            o.region,
            dollars(o.hourly_cost),
        )
        for o in report.offers
    ]
    yield from table([("CLOUD", "TYPE", "GPUS", "VCPUS", "GB", "REGION", "AN HOUR"), *rows])


def job_line(job: JobReport | None) -> str:
    if not job:
        return "no job"
    cause = f" (rank {job.failed_rank} exited {job.exit_code})" if job.status == "failed" and job.exit_code else ""
    return f"job {job.number} {job.status}{cause}"


def status_lines(report: StatusReport) -> Iterator[str]:
    if not report.clusters:
        yield "No clusters."
    for cluster in report.clusters:
        yield f"{style(cluster.name, bold=True)} on {_place(cluster)}: {job_line(cluster.job)}"
        yield from [f"  locked by {inert(cluster.locked_by)}"] if cluster.locked_by else []
        if cluster.standing and cluster.store and cluster.destroy_command:
            yield f"  {_STANDINGS[cluster.standing].format(inert(cluster.store))}"
            yield f"  to destroy it: {inert(cluster.destroy_command)}"
        if cluster.applied_by:
            commit = f" {cluster.commit[:10]}" if cluster.commit else ""
            yield f"  {inert(cluster.applied_by)} applied{commit} at {cluster.applied_at}"
        yield from ["  powered off by autostop"] * cluster.autostopped
        yield from [f"  stopped, and kept for later: {listed(cluster.parked)}"] * bool(cluster.parked)
        if cluster.hourly_cost != 0 or cluster.spent:
            yield f"  {dollars(cluster.hourly_cost)} an hour; about {dollars(cluster.spent)} so far"
        rows = [(n.rank, n.resource, n.fault or n.power, n.address, n.port, n.instance_type) for n in cluster.nodes]
        yield from (f"  {line}" for line in table([("RANK", "NODE", "POWER", "ADDRESS", "PORT", "TYPE"), *rows]))


def closing_line(cluster: ClusterStatus) -> str:
    running = sum(node.power == "running" for node in cluster.nodes)
    line = f"{cluster.name}: {running} of {len(cluster.nodes)} nodes running, {job_line(cluster.job)}."
    return line + f" Follow it: muster logs {cluster.name} -f" * bool(cluster.job and cluster.job.status == "running")


def drift_lines(report: DriftReport) -> Iterator[str]:
    for finding in report.findings:
        cost = f" ({dollars(finding.hourly_cost)} an hour)" * (finding.kind == "stray")
        yield f"{style(inert(finding.address), fg='yellow')}  {finding.kind.replace('_', ' ')}"
        yield f"    expected: {inert(finding.expected)}"
        yield f"    found:    {inert(finding.actual)}{cost}"
    if report.findings:
        yield style(f"{counted(len(report.findings), 'finding')}. To repair: muster apply PATH --refresh", bold=True)
    if report.has_errors:
        yield "muster could not see everything."
    elif not report.findings:
        yield f"No drift in {counted(len(report.checked), 'cluster')}."


def state_lines(report: StatusReport) -> Iterator[str]:
    header = ("NAME", "CLOUD", "NODES", "FILE", "LINEAGE", "SERIAL", "UPDATED", "BY")
    rows = [
        (c.name, c.cloud, len(c.nodes), c.file, c.lineage, c.serial, c.updated_at, c.updated_by)
        for c in report.clusters
    ]
    yield from table([header, *rows]) if rows else ["No clusters."]


def history_lines(report: HistoryReport) -> Iterator[str]:
    rows: list[tuple[object, ...]] = [("ENTRY", "SERIAL", "LINEAGE", "UPDATED", "BY", "RUNNING", "JOB", "")]
    for entry in report.entries:
        if not (d := entry.document):
            rows.append((entry.entry, *[None] * 6, "damaged"))
            continue
        job = f"{d.job_number} {d.job_status}" if d.job_status else None
        notes = ", ".join(
            note for note, is_so in (("current", entry.current), ("changing machines", d.unfinished)) if is_so
        )
        nodes = f"{d.running_nodes}/{d.nodes}"
        rows.append((entry.entry, d.serial, d.lineage[:8], d.updated_at, d.updated_by, nodes, job, notes))
    yield from table(rows)


def _place(cluster: ClusterStatus) -> str:
    return cluster.cloud if cluster.region == cluster.cloud else f"{cluster.cloud} {cluster.zone or cluster.region}"
