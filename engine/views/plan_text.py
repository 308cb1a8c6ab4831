"""A plan as text, and the parts of it that the markdown shows too."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from click import style

from muster.engine.api.reports import PlannedCluster, PlanReport, ResourceChange
from muster.engine.views.inert import inert
from muster.engine.views.text import dollars, gpus, table
from muster.schemas.diagnostics import counted

STEPS = ("sync", "mount", "setup", "run", "teardown")
RISKS = {
    "loses_disk": "loses the data on it",
    "interrupts_job": "interrupts the running job",
    "opens_to_world": "opens a port to the world",
    "never_stops": "nothing stops these GPUs: they bill until you stop or destroy the cluster",
}
FAILOVER = "it goes to the first of these that has capacity"
_INDEX = re.compile(r"\[(\d+)\]$")
_MAX_LINES = 40
_STYLES = {
    "create": ("+", "green"),
    "delete": ("-", "red"),
    "replace": ("-/+", "red"),
    **dict.fromkeys(("update", "restart", "stop", "start"), ("~", "yellow")),
    **dict.fromkeys(STEPS, (">", "cyan")),
}


class Detail(NamedTuple):
    """One line under a change. The mark is `|` for a script's line that is only quoted, and empty for a field."""

    mark: Literal["+", "-", "~", "|", ""]
    text: str


class Entry(msgspec.Struct, frozen=True):
    """A change, or the same change to several nodes."""

    address: str
    count: int
    change: ResourceChange

    @property
    def verb(self) -> str:
        ranks = self.change.ranks
        if self.change.action == "teardown":
            return "at the end"
        if not ranks or self.change.action == "delete":
            return self.change.action
        return f"on {'ranks' if len(ranks) > 1 else 'rank'} {_ranges(ranks)}"

    def details(self) -> list[Detail]:
        before, after = self.change.change.before, self.change.change.after
        if after is None:
            return []
        return list(_files(before, after) if self.change.type == "sync" else _fields(before, after))


def folded(changes: Iterable[ResourceChange]) -> Iterator[Entry]:
    """Merges equal changes to several nodes into one entry."""
    groups: dict[bytes, list[ResourceChange]] = {}
    for change in changes:
        key = (_INDEX.sub("", change.address), change.action, change.reason, change.risks, change.change)
        groups.setdefault(msgspec.msgpack.encode(key, order="deterministic"), []).append(change)
    for alike in groups.values():
        indexes = sorted(int(match[1]) for change in alike if (match := _INDEX.search(change.address)))
        yield Entry(_INDEX.sub(f"[{_ranges(indexes)}]", alike[0].address), len(alike), alike[0])


def tally(changes: Sequence[ResourceChange]) -> str:
    counts = Counter(change.action for change in changes if change.action not in STEPS)
    steps = dict.fromkeys(change.type for change in changes if change.action in STEPS)
    parts = [", ".join(f"{count} to {action}" for action, count in counts.items()), ", ".join(steps)]
    return "; then ".join(filter(None, parts))


def location(cluster: PlannedCluster) -> str:
    return cluster.cloud if cluster.region == cluster.cloud else f"{cluster.cloud} {cluster.region}"


def candidate_rows(cluster: PlannedCluster) -> Iterator[str]:
    rows = []
    for place in cluster.places:
        machine = f"{place.instance_type} (spot)" if place.spot else place.instance_type
        rows.append((place.zone or place.region, machine, f"{dollars(place.node_hourly_cost)} a machine-hour"))
    return table(rows)


def _ranges(numbers: Sequence[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def _files(before: dict[str, Any] | None, after: dict[str, Any]) -> Iterator[Detail]:
    if before is not None:
        yield from (Detail("+", path) for path in after["added"])
        yield from (Detail("~", path) for path in after["changed"])
        yield from (Detail("-", path) for path in after["removed"])


def _fields(before: dict[str, Any] | None, after: dict[str, Any]) -> Iterator[Detail]:
    for name in sorted({*after, *(before or ())}, key=lambda name: (name == "script", name)):
        old, new = (before or {}).get(name), after.get(name)
        if old == new or not (old or new):
            continue
        if name == "script" and before:
            yield from _script_diff(_script_lines(old), _script_lines(new))
        elif name == "script":
            yield from (Detail("|", line) for line in _script_lines(new))
        else:
            yield Detail("", f"{name}: {_value(name, old) + ' -> ' if before else ''}{_value(name, new)}")


def _script_lines(script: object) -> list[str]:
    """Splits a script as bash does: after a carriage return, a comment goes on."""
    return str(script).removesuffix("\n").split("\n")


def _script_diff(old: list[str], new: list[str]) -> Iterator[Detail]:
    import difflib

    for line in list(difflib.unified_diff(old, new, lineterm="", n=2))[3:]:
        if line.startswith("@@"):
            yield Detail("", "...")
        else:
            yield Detail("+" if line[0] == "+" else "-" if line[0] == "-" else "|", line[1:])


def _value(name: str, value: Any) -> str:
    if value in (None, {}, []):
        return "none"
    if name == "accelerators":
        return gpus(value)
    if isinstance(value, str):
        return value
    return msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=0).decode()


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
