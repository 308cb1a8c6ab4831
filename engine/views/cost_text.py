"""What `cost` prints."""

from collections.abc import Iterator

from click import style

from muster.engine.api import reports
from muster.engine.views.text import dollars, table


def cost_lines(report: reports.CostReport) -> Iterator[str]:
    since = f" since {report.since}" if report.since else ""
    if not report.clusters:
        yield f"No clusters{since}."
        return
    clusters = [(c.name, c.cloud, _spend(c), _now(c)) for c in report.clusters]
    yield from table([("CLUSTER", "CLOUD", "SPENT", "NOW"), *clusters])
    people = [(each.person, _spend(each)) for each in report.people]
    labels = [(each.label, _spend(each)) for each in report.labels]
    for heading, rows in (("PERSON", people), ("LABEL", labels)):
        if rows:
            yield ""
            yield from table([(heading, "SPENT"), *rows])
    yield ""
    yield style(f"Total{since}: {_spend(report)}, estimated from list prices.", bold=True)


def _now(cluster: reports.ClusterSpend) -> str:
    if cluster.destroyed:
        return "destroyed"
    return "an unknown price" if cluster.hourly_cost is None else f"{dollars(cluster.hourly_cost)} an hour"


def _spend(of: reports.ClusterSpend | reports.PersonSpend | reports.LabelSpend | reports.CostReport) -> str:
    if not of.unpriced_hours:
        return dollars(of.spent)
    return f"{dollars(of.spent)} + {of.unpriced_hours:,.2f} machine-hours with no price"
