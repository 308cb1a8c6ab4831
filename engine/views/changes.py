"""What the text and the markdown of a plan both say."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from muster.engine.api.reports import PlannedCluster, ResourceChange
from muster.engine.views.text import dollars, gpus

STEPS = ("sync", "mount", "setup", "run")
RISKS = {
    "loses_disk": "loses the data on it",
    "interrupts_job": "interrupts the running job",
    "opens_to_world": "opens a port to the world",
    "never_stops": "nothing stops these GPUs: they bill until you stop or destroy the cluster",
}
_INDEX = re.compile(r"\[(\d+)\]$")


class Detail(NamedTuple):
    """The mark is `|` for a line of a script that is only quoted, and empty for a field."""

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
        if not ranks or self.change.action == "delete":
            return self.change.action
        return f"on rank{'s' * (len(ranks) > 1)} {_ranges(ranks)}"

    def details(self) -> list[Detail]:
        before, after = self.change.change.before, self.change.change.after
        if after is None:
            return []
        return list(_files(before, after) if self.change.type == "sync" else _fields(before, after))


def folded(changes: Iterable[ResourceChange]) -> Iterator[Entry]:
    groups: dict[bytes, list[ResourceChange]] = {}
    for change in changes:
        likeness = (_INDEX.sub("", change.address), change.action, change.reason, change.risks, change.change)
        groups.setdefault(msgspec.msgpack.encode(likeness, order="deterministic"), []).append(change)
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


def place_rows(cluster: PlannedCluster) -> list[tuple[str, str, str]]:
    return [
        (p.zone or p.region, p.instance_type + " (spot)" * p.spot, f"{dollars(p.node_hourly_cost)} a machine-hour")
        for p in cluster.places
    ]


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
    """As bash splits it: after a carriage return, a comment goes on."""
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
