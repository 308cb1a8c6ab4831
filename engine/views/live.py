"""Events as a live table of nodes and steps, for a terminal. Scripts' output scrolls above it.

A large cluster gets one row of counts, and rows only for its head and the few nodes that most need a look.
"""

import sys
from collections import Counter, defaultdict

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from muster.engine.events import Output, Progress
from muster.engine.views.progress import PlainProgress
from muster.engine.views.rank_filter import MOST_NODES_SHOWN, RankFilter, is_own_failure

_STEPS = ("connect", "ready", "sync", "mount", "initialize", "container", "setup", "start", "run", "probe")
_LISTED_OF_MANY = 5
_Row = tuple[str, int | None]


class LiveProgress(PlainProgress):
    def __init__(
        self, *, several_clusters: bool, output_to_stderr: bool = False, ranks: RankFilter | None = None
    ) -> None:
        super().__init__(several_clusters=several_clusters, output_to_stderr=output_to_stderr, ranks=ranks)
        self._steps: dict[_Row, dict[str, str]] = defaultdict(dict)
        self._notes: dict[_Row, str] = {}
        self._at_fault: set[_Row] = set()
        self._spinner = Spinner("dots", style="cyan")
        self._console = Console(stderr=True)
        self._live = Live(
            console=self._console, get_renderable=self._table, redirect_stdout=False, redirect_stderr=False
        )

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        self._live.stop()

    def write(self, text: str, *, err: bool) -> None:
        if err or sys.stdout.isatty():
            self._console.print(Text.from_ansi(text), soft_wrap=True)
        else:
            super().write(text, err=err)

    def show_output(self, event: Output) -> None:
        self._notes[event.cluster, event.rank] = event.text if event.transient else ""
        if not event.transient:
            super().show_output(event)

    def show_progress(self, event: Progress) -> None:
        row = (event.cluster, event.rank)
        if event.detail or event.rank is not None:
            self._live.start()  # no sooner, or it would draw over the bar of a first download of the tools
        elif not self._live.is_started:
            super().show_progress(event)
        self._steps[row] = self._steps[row] | {event.step: event.status}
        self._notes[row] = event.detail
        if is_own_failure(event):
            self._at_fault.add(row)

    def _table(self) -> Table:
        rows = dict(self._steps)
        seen = {step for steps in rows.values() for step in steps}
        columns = [step for step in ("machines", "upload", *_STEPS) if step in seen]
        table = Table("", *columns, box=None, header_style="dim", pad_edge=False)
        table.add_column(no_wrap=True, overflow="ellipsis", max_width=max(10, self._console.width - 60))
        listed = self._by_urgency(rows)
        for cluster, size in Counter(cluster for cluster, rank in rows if rank is not None).items():
            if size > MOST_NODES_SHOWN:
                nodes = [row for row in listed if row[0] == cluster and row[1] is not None]
                tallies = (_tally(Counter(rows[row].get(step) for row in nodes)) for step in columns)
                table.add_row(Text(f"{cluster}: {size:,} nodes"), *tallies)
                kept = {(cluster, None), (cluster, 0), *nodes[:_LISTED_OF_MANY]}
                listed = [row for row in listed if row[0] != cluster or row in kept]
        room = max(1, self._console.height - 4 - table.row_count)
        marks = {"done": Text("✓", "green"), "failed": Text("✗", "red"), "started": self._spinner, None: ""}
        for row in sorted(listed[:room], key=lambda row: (row[0], -1 if row[1] is None else row[1])):
            cells = (marks[rows[row].get(step)] for step in columns)
            table.add_row(Text(self.label(*row)[1:-1]), *cells, Text.from_ansi(self._notes.get(row, "")))  # type: ignore[arg-type]
        if len(listed) > room:
            table.add_row(f"{len(listed) - room} more")
        return table

    def _by_urgency(self, rows: dict[_Row, dict[str, str]]) -> list[_Row]:
        """Puts first the rows that have failed, then those that are busy, for when not all are shown."""

        def urgency(row: _Row) -> tuple[bool, bool, bool, int]:
            statuses = rows[row].values()
            return row not in self._at_fault, "failed" not in statuses, "started" not in statuses, row[1] or 0

        return sorted(rows, key=urgency)


def _tally(statuses: Counter[str | None]) -> Text:
    """Counts the nodes that have done a step, and those on which it has failed."""
    marks = (("done", "✓", "green"), ("failed", "✗", "red"), ("started", "…", "cyan"))
    return Text(" ").join(Text(f"{statuses[key]}{mark}", colour) for key, mark, colour in marks if statuses[key])
