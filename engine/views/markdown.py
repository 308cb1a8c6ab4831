"""What `--format markdown` prints: reports for a pull request's comment or a job's summary."""

from collections.abc import Iterable, Sequence

from muster.engine.api import reports
from muster.engine.api.reports import Cost, DriftReport, Message, PlannedCluster, PlanReport, Report
from muster.engine.views.markdown_page import Fold, Page, code
from muster.engine.views.plan_text import FAILOVER, RISKS, STEPS, Entry, candidate_rows, folded, location, tally
from muster.engine.views.text import dollars, work_line
from muster.schemas.diagnostics import counted

_SEVERE_RISKS = ("loses_disk", "interrupts_job")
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
    page = Page(_verdict(report.resource_changes, clusters))
    page.rows("> [!CAUTION]", _risk_rows(entries, _SEVERE_RISKS), "caution")
    page.rows("> [!WARNING]", _risk_rows(entries, [risk for risk in RISKS if risk not in _SEVERE_RISKS]), "lesser risk")
    _add_messages(page, report.diagnostics)
    costs = (
        (code(c.name), code(location(c)), f"{c.num_nodes:,}", _from_to(c.hourly_cost), _from_to(c.monthly_cost))
        for c in clusters
    )
    page.table(("cluster", "where", "nodes", "an hour", "a month"), costs, "cluster")
    actions = ((code(entry.address), _action(entry), code(entry.change.reason)) for entry in entries)
    page.table(("what", "action", "why"), actions, "row")
    candidates = (
        Fold(f"{cluster.name}: {FAILOVER}", [f"- {row}" for row in candidate_rows(cluster)])
        for cluster in clusters
        if len(cluster.places) > 1
    )
    # Scripts and files come first: nothing else on the page hints at what they hold.
    details = map(_details, sorted(entries, key=lambda entry: entry.change.action not in STEPS))
    page.folds([*details, *candidates, *_quotations(report.diagnostics)])
    return page.text()


def drift_markdown(report: DriftReport) -> str:
    drifted = {finding.cluster for finding in report.findings}
    found = f"Drift: {counted(len(report.findings), 'finding')} in {counted(len(drifted), 'cluster')}."
    if report.has_errors:
        verdict = f"**muster could not look at everything.** {found if drifted else ''}".strip()
    else:
        verdict = f"**{found}**" if drifted else f"**No drift** in {counted(len(report.checked), 'cluster')}."
    if stray_cost := sum(finding.hourly_cost or 0 for finding in report.findings):
        verdict += f" Stray machines cost {dollars(stray_cost)} an hour."
    page = Page(verdict)
    _add_messages(page, report.diagnostics)
    rows = ([code(cell) for cell in (f.address, f.kind, f.expected, f.actual)] for f in report.findings)
    page.table(("what", "kind", "expected", "actual"), rows, "finding")
    page.folds([Fold("checked", [f"- {name}" for name in report.checked]), *_quotations(report.diagnostics)])
    return page.text()


def messages_markdown(report: Report) -> str:
    """Renders the diagnostics of any other report, and the clusters of a status."""
    errors = sum(message.severity == "error" for message in report.diagnostics)
    page = Page(f"**Failed, with {counted(errors, 'error')}.**" if errors else "**No errors.**")
    _add_messages(page, report.diagnostics)
    if isinstance(report, reports.StatusReport):
        rows = ((code(c.name), _running(c), work_line(c)) for c in report.clusters)
        page.table(("cluster", "nodes running", "job"), rows, "cluster")
    page.folds(_quotations(report.diagnostics))
    return page.text()


def _running(cluster: reports.ClusterStatus) -> str:
    return "none: it is complete" if cluster.complete else f"{cluster.running_nodes:,} of {len(cluster.nodes):,}"


def _total(costs: Sequence[Cost]) -> Cost:
    """Adds costs up. A sum is unknown when any part is."""

    def total(parts: list[float | None]) -> float | None:
        return None if None in parts else round(sum(part or 0 for part in parts), 4)

    return Cost(total([cost.before for cost in costs]), total([cost.after for cost in costs]))


def _verdict(changes: list[reports.ResourceChange], clusters: list[PlannedCluster]) -> str:
    if not changes:
        return "**No changes.**"
    disks = sum("loses_disk" in change.risks for change in changes)
    jobs = len({change.cluster for change in changes if "interrupts_job" in change.risks})
    verdict = f"**Plan: {tally(changes)}.**"
    if disks:
        verdict += f" **Loses {counted(disks, 'disk')}.**"
    if jobs:
        verdict += f" **Interrupts {counted(jobs, 'job')}.**"
    return f"{verdict} {_cost_sentence(clusters)}"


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
    return f"{entry.verb} {entry.count:,}" if entry.count > 1 else entry.verb


def _risk_rows(entries: list[Entry], risks: Sequence[str]) -> list[str]:
    return [
        f"> - {code(entry.address)} ({entry.change.action}): {', and '.join(told)}"
        for entry in sorted(entries, key=lambda entry: "loses_disk" not in entry.change.risks)
        if (told := [RISKS[risk] for risk in entry.change.risks if risk in risks])
    ]


def _details(entry: Entry) -> Fold:
    return Fold(entry.address, [f"{_DIFF_MARKS[mark]} {text}" for mark, text in entry.details()], "diff")


def _add_messages(page: Page, messages: Iterable[Message]) -> None:
    rows = []
    for message in sorted(messages, key=lambda message: _SEVERITIES.index(message.severity)):
        parts = (message.position, message.summary, message.detail.partition("\n")[0], message.fix)
        rows.append(f"- **{message.severity}** " + " · ".join(code(part, longest=600) for part in parts if part))
    page.rows("", rows, "message")


def _quotations(messages: Iterable[Message]) -> list[Fold]:
    """Folds away each detail's further lines, such as the end of a failed script's log."""
    return [Fold(message.summary, [f"| {line}" for line in message.detail.split("\n")[1:]]) for message in messages]
