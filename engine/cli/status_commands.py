"""status."""

from typing import Any

import click

import muster
from muster.engine.cli import options, output
from muster.engine.views import text


@click.command()
@click.argument("names", nargs=-1)
@click.option("--refresh", is_flag=True, help="Ask the cloud and the nodes. Local clusters are always asked.")
@click.option("--all", "all_stores", is_flag=True, help="All that you have applied from this machine, in any store.")
@options.combine(options.where, options.formats)
def status(names: tuple[str, ...], **keys: Any) -> None:
    """Show clusters, their nodes and their jobs."""
    output.show(muster.status(*names, **keys), text.status_lines)
