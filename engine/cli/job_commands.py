"""status, logs, exec and cancel."""

from typing import Any

import click

import muster
from muster.engine.cli import options, output
from muster.engine.views import text
from muster.engine.views.command_output import CommandOutput
from muster.engine.views.progress import PlainProgress


def _parse_ranks(context: click.Context, option: click.Parameter, given: str | None) -> list[int] | None:
    if given is None:
        return None
    ranks: list[int] = []
    for part in given.split(","):
        first, _, last = part.strip().partition("-")
        if not (first.isdecimal() and (last or first).isdecimal() and int(first) <= int(last or first) < 100_000):
            raise click.BadParameter("write ranks like 0,2 or 1-3.")
        ranks += range(int(first), int(last or first) + 1)
    return ranks


@click.command()
@click.argument("names", nargs=-1)
@click.option("--refresh", is_flag=True, help="Ask the cloud and the nodes. Local clusters are always asked.")
@click.option("--all", "all_stores", is_flag=True, help="All that you have applied from this machine, in any store.")
@options.combine(options.where, options.formats)
def status(names: tuple[str, ...], **keys: Any) -> None:
    """Show clusters, their nodes and their jobs."""
    output.show(muster.status(*names, **keys), text.status_lines)


@click.command()
@click.argument("name")
@click.option("--rank", "--ranks", "ranks", metavar="R", callback=_parse_ranks, help="Only these ranks.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--setup", is_flag=True, help="The logs of setup, not of run.")
@click.option("--status", "status_only", is_flag=True, help="Print only the job's status; exit 0 if it succeeded.")
@options.where
def logs(name: str, status_only: bool, **keys: Any) -> int:
    """Print the last job's logs, which stay on the nodes."""
    if not status_only:
        with PlainProgress(several_clusters=False) as view:
            muster.logs(name, on_event=view, **keys)
        return 0
    if keys["follow"]:
        muster.logs(name, **keys)
    report = muster.status(name, state=keys["state"], refresh=True)
    job = report.clusters[0].job
    output.show(report, lambda _: [text.job_line(job)])
    return 0 if job and job.status == "succeeded" else 1


@click.command("exec")
@click.argument("name")
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--ranks", "--rank", "ranks", metavar="R,R", callback=_parse_ranks, help="Only these ranks.")
@click.option("--live", is_flag=True, help="Print lines as they come, not rank by rank.")
@options.where
def execute(name: str, words: tuple[str, ...], live: bool, **keys: Any) -> None:
    """Run a command on the nodes, with the variables and PATH that run has."""
    view = CommandOutput(live=live)
    muster.execute(name, *words, on_start=view.expect, on_output=view, **keys)


@click.command()
@click.argument("name")
@options.combine(options.ignored_yes, options.where)
def cancel(name: str, state: str | None) -> None:
    """End the job, with every process that it started. The machines keep running."""
    cancelled = muster.cancel(name, state=state)
    if cancelled.job is not None:
        click.echo(f"Job {cancelled.job} of {name} is cancelled.")
    elif cancelled.daemons:
        click.echo(f"The daemons of {name} are stopped. The next apply starts them again.")
    else:
        click.echo(f"{name} has no running job.")
