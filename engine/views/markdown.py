"""What `--format markdown` prints: reports for a pull request's comment or a job's summary."""

from collections.abc import Iterable, Sequence

from muster.engine.api.reports import (
    Cost,
    DriftReport,
    Message,
    PlannedCluster,
    PlanReport,
    Report,
    ResourceChange,
    StatusReport,
)
from muster.engine.views.changes import RISKS, STEPS, Entry, folded, location, place_rows, tally
from muster.engine.views.markdown_page import Fold, Page, code
from muster.engine.views.text import dollars, job_line, table
from muster.schemas.diagnostics import counted

_GRAVE = ("loses_disk", "interrupts_job")
_DIFF_MARKS = {"+": "+", "-": "-", "~": "!", "|": " ", "": "#"}
_SEVERITIES = ("error", "warning", "note")


def markdown_of(report: Report) -> str:
    if isinstance(report, PlanReport):
        return plan_markdown(report)
    return drift_markdown(report) if isinstance(report, DriftReport) else messages_markdown(report)


def plan_markdown(report: PlanReport) -> str:
    entries = list(folded(report.resource_changes))
    changed = {change.cluster for change in report.resource_changes}
    clusters = [cluster for cluster in report.clusters if cluster.name in changed]
    page = Page()
    page.add(_verdict(report.resource_changes, clusters))
    page.rows("> [!CAUTION]", _risk_rows(entries, _GRAVE), "caution")
    page.rows("> [!WARNING]", _risk_rows(entries, [risk for risk in RISKS if risk not in _GRAVE]), "lesser risk")
    _add_messages(page, report.diagnostics)
    page.table(
        ("cluster", "where", "nodes", "an hour", "a month"),
        (
            (code(c.name), code(location(c)), f"{c.num_nodes:,}", _from_to(c.hourly_cost), _from_to(c.monthly_cost))
            for c in clusters
        ),
        "cluster",
    )
    page.table(
        ("what", "action", "why"), ((code(e.address), _action(e), code(e.change.reason)) for e in entries), "row"
    )
    places = (
        Fold(
            f"{cluster.name}: it lands in the first of these that has room",
            [f"- {row}" for row in table(place_rows(cluster))],
        )
        for cluster in clusters
        if len(cluster.places) > 1
    )
    # Scripts and files come first: nothing else on the page hints at what they hold.
    details = map(_details, sorted(entries, key=lambda entry: entry.change.action not in STEPS))
    page.folds([*details, *places, *_quotations(report.diagnostics)])
    return page.text()


def drift_markdown(report: DriftReport) -> str:
    drifted = {finding.cluster for finding in report.findings}
    found = f"Drift: {counted(len(report.findings), 'finding')} in {counted(len(drifted), 'cluster')}."
    if _errors(report):
        verdict = f"**muster could not look at everything.** {found * bool(drifted)}".strip()
    else:
        verdict = f"**{found}**" if drifted else f"**No drift** in {counted(len(report.checked), 'cluster')}."
    if stray_cost := sum(finding.hourly_cost or 0 for finding in report.findings):
        verdict += f" Stray machines cost {dollars(stray_cost)} an hour."
    page = Page()
    page.add(verdict)
    _add_messages(page, report.diagnostics)
    page.table(
        ("what", "kind", "expected", "actual"),
        ([code(cell) for cell in (f.address, f.kind, f.expected, f.actual)] for f in report.findings),
        "finding",
    )
    page.folds([Fold("checked", [f"- {name}" for name in report.checked]), *_quotations(report.diagnostics)])
    return page.text()


def messages_markdown(report: Report) -> str:
    page = Page()
    page.add(_outcome(report))
    _add_messages(page, report.diagnostics)
    page.folds(_quotations(report.diagnostics))
    return page.text()


def status_markdown(report: StatusReport) -> str:
    page = Page()
    page.add(_outcome(report))
    _add_messages(page, report.diagnostics)
    rows = (
        (code(c.name), f"{sum(node.power == 'running' for node in c.nodes):,} of {len(c.nodes):,}", job_line(c.job))
        for c in report.clusters
    )
    page.table(("cluster", "nodes running", "job"), rows, "cluster")
    page.folds(_quotations(report.diagnostics))
    return page.text()


def _total(costs: Sequence[Cost]) -> Cost:
    """Unknown when any part is."""

    def total(parts: list[float | None]) -> float | None:
        return None if None in parts else round(sum(part or 0 for part in parts), 4)

    return Cost(total([cost.before for cost in costs]), total([cost.after for cost in costs]))


def _verdict(changes: list[ResourceChange], clusters: list[PlannedCluster]) -> str:
    if not changes:
        return "**No changes.**"
    disks = sum("loses_disk" in change.risks for change in changes)
    jobs = len({change.cluster for change in changes if "interrupts_job" in change.risks})
    harms = [f"**Loses {counted(disks, 'disk')}.**"] * bool(disks)
    harms += [f"**Interrupts {counted(jobs, 'job')}.**"] * bool(jobs)
    return " ".join([f"**Plan: {tally(changes)}.**", *harms, _cost_sentence(clusters)])


def _cost_sentence(clusters: list[PlannedCluster]) -> str:
    hourly, monthly = _total([c.hourly_cost for c in clusters]), _total([c.monthly_cost for c in clusters])
    if hourly.before is None or hourly.after is None or monthly.before is None or monthly.after is None:
        return "The change in cost is unknown."
    if hourly.before == hourly.after:
        return "No change in cost."
    sign = "+" if hourly.after > hourly.before else "-"
    hour, month = dollars(abs(hourly.after - hourly.before)), dollars(abs(monthly.after - monthly.before))
    return f"Cost: **{sign}{hour} an hour** ({sign}{month} a month)."


def _from_to(cost: Cost) -> str:
    return dollars(cost.after) if cost.before == cost.after else f"{dollars(cost.before)} → {dollars(cost.after)}"


def _action(entry: Entry) -> str:
    if entry.verb != entry.change.action:
        return code(entry.verb)  # a list of ranks has no bound
    return entry.verb + f" {entry.count:,}" * (entry.count > 1)


def _risk_rows(entries: list[Entry], risks: Sequence[str]) -> list[str]:
    return [
        f"> - {code(entry.address)} ({entry.change.action}): {', and '.join(told)}"
        for entry in sorted(entries, key=lambda entry: "loses_disk" not in entry.change.risks)
        if (told := [RISKS[risk] for risk in entry.change.risks if risk in risks])
    ]


def _details(entry: Entry) -> Fold:
    return Fold(entry.address, [f"{_DIFF_MARKS[mark]} {text}" for mark, text in entry.details()], "diff")


def _outcome(report: Report) -> str:
    return f"**Failed, with {counted(_errors(report), 'error')}.**" if _errors(report) else "**No errors.**"


def _errors(report: Report) -> int:
    return sum(message.severity == "error" for message in report.diagnostics)


def _add_messages(page: Page, messages: Iterable[Message]) -> None:
    rows = []
    for message in sorted(messages, key=lambda message: _SEVERITIES.index(message.severity)):
        place = ":".join(str(part) for part in (message.file, message.line, message.column) if part)
        parts = (place, message.summary, message.detail.partition("\n")[0], message.fix)
        rows.append(f"- **{message.severity}** " + " · ".join(code(part, longest=600) for part in parts if part))
    page.rows("", rows, "message")


def _quotations(messages: Iterable[Message]) -> list[Fold]:
    """A detail's further lines, such as the end of a failed script's log."""
    return [Fold(message.summary, [f"| {line}" for line in message.detail.split("\n")[1:]]) for message in messages]
