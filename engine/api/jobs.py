"""logs, exec and cancel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from muster.engine.api.callbacks import ignore
from muster.engine.api.targets import PathLike, open_store
from muster.engine.events import Report
from muster.engine.jobs import connect
from muster.engine.jobs.cancel import cancel as cancel_job
from muster.engine.jobs.execute import OnBytes, run_on_nodes
from muster.engine.jobs.logs import show_logs
from muster.schemas.diagnostics import failure


class Cancelled(NamedTuple):
    job: int | None  # its number, if one was running
    daemons: bool  # whether a Ray cluster's were stopped


def logs(
    name: str,
    *,
    state: PathLike | None = None,
    ranks: Sequence[int] | None = None,
    follow: bool = False,
    setup: bool = False,
    on_event: Report = ignore,
) -> None:
    """Passes each line of the last job's logs to `on_event`. With `follow`, it returns when the job ends."""
    show_logs(open_store(state), name, ranks, on_event, setup=setup, wait=follow)


def execute(
    name: str,
    *words: str,
    state: PathLike | None = None,
    ranks: Sequence[int] | None = None,
    on_start: Callable[[list[int]], None] = ignore,
    on_output: OnBytes = ignore,
) -> None:
    """Runs a command on the nodes, with the variables and PATH that run has. Raises if it fails on any of them."""
    store = open_store(state)
    with connect.connected(store, store.require(name)) as fleet:
        nodes = connect.running_nodes(fleet, ranks)
        on_start([node.rank for node in nodes])
        codes = run_on_nodes(fleet, nodes, words, on_output)
    if failed := [f"rank {node.rank} exited {code}" for node, code in zip(nodes, codes, strict=True) if code]:
        raise failure("Command failed", f"{', '.join(failed).capitalize()}.")


def cancel(name: str, *, state: PathLike | None = None) -> Cancelled:
    """Ends the job, with every process that it started. The machines keep running."""
    store = open_store(state)
    job = cancel_job(store, name)
    return Cancelled(job.number, False) if job else Cancelled(None, store.require(name).spec.is_service)
