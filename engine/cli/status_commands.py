"""status and cost."""

import contextlib
import os
import sys
import time
from collections.abc import Iterable
from typing import Any

import click

import muster
from muster.engine.api.reports import StatusReport, to_json_line
from muster.engine.cli import options, output
from muster.engine.views.cost_text import cost_lines
from muster.engine.views.inert import for_log
from muster.engine.views.status_text import status_lines

_targets = click.argument("targets", nargs=-1, metavar="[NAME|PATH]...")


@click.command()
@_targets
@click.option("--refresh", is_flag=True, help="Ask the cloud and the nodes. Local clusters are always asked.")
@click.option("--all", "all_stores", is_flag=True, help="All that you have applied from this machine, in any store.")
@click.option("--watch", is_flag=True, help="Keep asking, and show the GPUs' use, until interrupted.")
@options.combine(options.where, options.formats)
def status(targets: tuple[str, ...], watch: bool, **keys: Any) -> None:
    """Show clusters, their nodes and their jobs."""
    if not watch:
        output.show(muster.status(*targets, **keys), status_lines)
        return
    if keys["all_stores"]:
        raise click.UsageError("--watch looks at one store, and so takes no --all.")
    each_report = muster.watch_status(*targets, state=keys["state"])
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(each_report):
        _show_each(each_report)


def _show_each(each_report: Iterable[StatusReport]) -> None:
    if output.wants_json():
        for report in each_report:
            click.echo(for_log(to_json_line(report)))
    elif sys.stdout.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("CI"):
        from muster.engine.views.status_screen import redraw

        redraw(each_report)
    else:
        for report in each_report:
            output.show(report, lambda shown: [time.strftime("%FT%TZ", time.gmtime()), *status_lines(shown), ""])


@click.command()
@_targets
@click.option("--since", metavar="DURATION|DATE", help="Count only from then, such as 30d or 2025-03-01.")
@options.combine(options.where, options.formats)
def cost(targets: tuple[str, ...], **keys: Any) -> int:
    """Estimate the spend by cluster, person and label, destroyed clusters included."""
    report = muster.cost(*targets, **keys)
    output.show(report, cost_lines)
    return 1 if report.has_errors else 0
