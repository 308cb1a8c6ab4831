"""A plan for people."""

from collections.abc import Iterator

from click import style

from muster.engine.api.reports import PlannedCluster, PlanReport
from muster.engine.views.changes import FAILOVER, RISKS, STEPS, Entry, candidate_rows, folded, location, tally
from muster.engine.views.inert import inert
from muster.engine.views.text import dollars
from muster.schemas.diagnostics import counted

_MAX_LINES = 40
_STYLES = {
    "create": ("+", "green"),
    "delete": ("-", "red"),
    "replace": ("-/+", "red"),
    **dict.fromkeys(("update", "restart", "stop", "start"), ("~", "yellow")),
    **dict.fromkeys(STEPS, (">", "cyan")),
}


def plan_lines(report: PlanReport) -> Iterator[str]:
    for cluster in report.clusters:
        changes = [change for change in report.resource_changes if change.cluster == cluster.name]
        if changes:
            yield from _heading(cluster)
            for entry in folded(changes):
                yield from _entry_lines(entry)
            yield ""
    yield style(f"Plan: {tally(report.resource_changes)}.", bold=True) if report.resource_changes else "No changes."


def _heading(cluster: PlannedCluster) -> Iterator[str]:
    yield f"{style(cluster.name, bold=True)}: {counted(cluster.num_nodes, 'node')} on {inert(location(cluster))}"
    hourly, monthly = cluster.hourly_cost, cluster.monthly_cost
    if (hourly.before, hourly.after) != (0, 0):
        hour, month = (f"{dollars(cost.before)} -> {dollars(cost.after)}" for cost in (hourly, monthly))
        yield f"  cost: {hour} an hour, {month} a month"
    if len(cluster.places) > 1:
        yield f"  {FAILOVER}:"
        yield from (f"      {line}" for line in candidate_rows(cluster))


def _entry_lines(entry: Entry) -> Iterator[str]:
    symbol, colour = _STYLES[entry.change.action]
    yield f"{style(f'{symbol:>3} {inert(entry.address)}', fg=colour)}  {entry.verb}: {inert(entry.change.reason)}"
    yield from (style(f"      ! {RISKS[risk]}", fg="red", bold=True) for risk in entry.change.risks)
    details = entry.details()
    yield from (f"      {inert(f'{mark} {text}' if mark else text)}" for mark, text in details[:_MAX_LINES])
    if len(details) > _MAX_LINES:
        yield f"      ... and {len(details) - _MAX_LINES:,} more lines, which --format json shows"
