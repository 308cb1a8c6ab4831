"""Redraws `status --watch` in place, on a terminal."""

from collections.abc import Iterable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from muster.engine.api import reports
from muster.engine.views.status_text import status_lines
from muster.engine.views.text import message_lines


def redraw(each_report: Iterable[reports.StatusReport]) -> None:
    """Shows each report in place of the one before. The last stays on the screen."""
    console = Console()
    with Live(console=console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        for report in each_report:
            lines = [*message_lines(report.diagnostics), *status_lines(report)]
            live.update(Text.from_ansi("\n".join(lines)), refresh=True)
