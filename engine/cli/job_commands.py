"""status, logs, exec and cancel."""

import click

from muster.engine.cli import common
from muster.engine.events import Event
from muster.engine.views import reporting, text
from muster.engine.views.command_output import CommandOutput
from muster.engine.views.progress import PlainProgress
from muster.schemas.diagnostics import MusterError, error


def parse_ranks(context: click.Context, option: click.Parameter, given: str | None) -> list[int] | None:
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
@click.option("--all", "everywhere", is_flag=True, help="All that you have applied from this machine, in any store.")
@common.options(common.where, common.formats)
def status(names: tuple[str, ...], refresh: bool, everywhere: bool) -> None:
    """Show clusters, their nodes and their jobs."""
    from muster.engine.cli import statuses

    if everywhere:
        report = statuses.in_every_store(names, refresh=refresh)
    else:
        report = statuses.in_store(common.open_store(), names, refresh=refresh)
    common.show(report, text.status_lines)


@click.command()
@click.argument("name")
@click.option("--rank", "--ranks", "ranks", metavar="R", callback=parse_ranks, help="Only these ranks.")
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--setup", is_flag=True, help="The logs of setup, not of run.")
@click.option("--status", "status_only", is_flag=True, help="Print only the job's status; exit 0 if it succeeded.")
@common.where
def logs(name: str, ranks: list[int] | None, follow: bool, setup: bool, status_only: bool) -> int:
    """Print the last job's logs, which stay on the nodes."""
    from muster.engine.jobs.logs import show_logs
    from muster.engine.observe.recording import refreshed

    store = common.open_store()

    def discard(event: Event) -> None:
        pass

    if follow or not status_only:
        with PlainProgress(several_clusters=False) as view:
            show_logs(store, name, ranks, discard if status_only else view, setup=setup, wait=follow)
    if not status_only:
        return 0
    seen = refreshed(store, store.require(name))
    common.say(seen.warnings)
    job = reporting.cluster_status(seen.state, None).job
    click.echo(text.job_line(job))
    return 0 if job and job.status == "succeeded" else 1


@click.command("exec")
@click.argument("name")
@click.argument("words", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--ranks", "--rank", "ranks", metavar="R,R", callback=parse_ranks, help="Only these ranks.")
@click.option("--live", is_flag=True, help="Print lines as they come, not rank by rank.")
@common.where
def execute(name: str, words: tuple[str, ...], ranks: list[int] | None, live: bool) -> None:
    """Run a command on the nodes, with the variables and PATH that run has."""
    from muster.engine.jobs import connect, execute

    store = common.open_store()
    with connect.connected(store, store.require(name)) as fleet:
        nodes = connect.running_nodes(fleet, ranks)
        codes = execute.execute(fleet, nodes, words, CommandOutput([node.rank for node in nodes], live=live))
    if failed := [f"rank {node.rank} exited {code}" for node, code in zip(nodes, codes, strict=True) if code]:
        raise MusterError(error("Command failed", f"{', '.join(failed).capitalize()}."))


@click.command()
@click.argument("name")
@click.option("-y", "--yes", is_flag=True, hidden=True, expose_value=False)
@common.where
def cancel(name: str) -> None:
    """End the job, with every process that it started. The machines keep running."""
    from muster.engine.jobs import cancel

    store = common.open_store()
    if job := cancel.cancel(store, name):
        click.echo(f"Job {job.number} of {name} is cancelled.")
    elif store.require(name).spec.is_service:
        click.echo(f"The daemons of {name} are stopped. The next apply starts them again.")
    else:
        click.echo(f"{name} has no running job.")
