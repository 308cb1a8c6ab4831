"""Events as a live table of nodes and steps, for a terminal. Scripts' output scrolls above it."""

import sys
from collections import defaultdict

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from muster.engine.events import Output, Progress
from muster.engine.views.progress import PlainProgress

_STEPS = ("connect", "ready", "sync", "mount", "initialize", "container", "setup", "start", "run", "probe")
_Row = tuple[str, int | None]


class LiveProgress(PlainProgress):
    def __init__(self, *, several_clusters: bool, output_to_stderr: bool = False) -> None:
        super().__init__(several_clusters=several_clusters, output_to_stderr=output_to_stderr)
        self._steps: dict[_Row, dict[str, str]] = defaultdict(dict)
        self._notes: dict[_Row, str] = {}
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

    def _table(self) -> Table:
        rows = dict(self._steps)
        columns = [step for step in ("machines", "upload", *_STEPS) if any(step in steps for steps in rows.values())]
        table = Table("", *columns, box=None, header_style="dim", pad_edge=False)
        table.add_column(no_wrap=True, overflow="ellipsis", max_width=max(10, self._console.width - 60))
        room = max(1, self._console.height - 4)
        # When not all fit, those that have failed or are busy come first.
        shown = sorted(rows, key=lambda row: ("failed" not in rows[row].values(), "started" not in rows[row].values()))
        marks = {"done": Text("✓", "green"), "failed": Text("✗", "red"), "started": self._spinner, None: ""}
        for row in sorted(shown[:room], key=lambda row: (row[0], -1 if row[1] is None else row[1])):
            cells = (marks[rows[row].get(step)] for step in columns)
            table.add_row(Text(self.label(*row)[1:-1]), *cells, Text.from_ansi(self._notes.get(row, "")))  # type: ignore[arg-type]
        if len(rows) > room:
            table.add_row(f"{len(rows) - room} more")
        return table
