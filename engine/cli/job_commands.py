"""jobs, logs, cancel, submit and fetch."""

from typing import Any

import click

import muster
from muster.engine.cli import options, output
from muster.engine.views import text
from muster.engine.views.progress import PlainProgress


@click.command()
@click.argument("name")
@click.option("--rank", "--ranks", "ranks", metavar="R", callback=options.parse_ranks, help="Only these ranks.")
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


@click.command()
@click.argument("name")
@options.combine(options.ignored_yes, options.where)
def cancel(name: str, state: str | None) -> None:
    """End the job, with every process that it started. The machines keep running."""
    cancelled = muster.cancel(name, state=state)
    if cancelled.setup:
        click.echo(f"The setup of {name} is cancelled. The next apply runs it again.")
    if cancelled.job is not None:
        click.echo(f"Job {cancelled.job} of {name} is cancelled.")
    elif cancelled.daemons:
        click.echo(f"The daemons of {name} are stopped. The next apply starts them again.")
    elif not cancelled.setup:
        click.echo(f"{name} has no running job.")
