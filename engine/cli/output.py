"""Prints results and diagnostics in the chosen format."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import click

from muster.engine.api import reporting, reports
from muster.engine.cli.options import chosen
from muster.engine.views import text
from muster.engine.views.inert import for_log
from muster.schemas.diagnostics import Diagnostic

R = TypeVar("R", bound=reports.Report)


def wants_json() -> bool:
    return chosen.get("format") == "json"


def echo_json(report: reports.Report) -> None:
    click.echo(for_log(reports.to_json(report)))


def echo_lines(lines: Iterable[str], *, err: bool = False) -> None:
    if joined := "\n".join(lines):
        click.echo(joined, err=err)


def show(report: R, lines: Callable[[R], Iterable[str]]) -> None:
    """Prints a command's result. As text, its diagnostics go to stderr."""
    if wants_json():
        echo_json(report)
    elif chosen.get("format") == "markdown":
        from muster.engine.views.markdown import markdown_of

        click.echo(markdown_of(report))
    else:
        echo_lines(text.message_lines(report.diagnostics), err=True)
        echo_lines(lines(report))


def say(diagnostics: Iterable[Diagnostic]) -> None:
    echo_lines(text.message_lines(reporting.messages(diagnostics)), err=True)
