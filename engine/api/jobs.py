"""jobs, logs and cancel."""

from collections.abc import Sequence

from muster.engine.api.targets import PathLike, open_store
from muster.engine.events import Output, Report, ignore
from muster.engine.jobs import connect
from muster.engine.jobs.cancel import Cancelled
from muster.engine.jobs.cancel import cancel as cancel_job
from muster.engine.nodes import node_scripts
from muster.engine.nodes.fleet import succeeded
from muster.engine.nodes.node import Node
from muster.engine.nodes.tasks import on_each
from muster.schemas.diagnostics import failure, note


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
    store = open_store(state)
    with connect.connected(store, store.require(name)) as fleet:
        fleet.report_to(on_event)
        job, tails = fleet.state.job, store.log_tails(fleet.state)

        def step_of(node: Node) -> str | None:
            host = node.member.host
            if setup:
                has_failed_early = host.initialize and host.initialize.status != "succeeded"
                record = host.initialize if has_failed_early else host.setup or host.initialize
                return record.id if record else None
            if host.start:
                return host.start.id
            return job.step_id if job and node.member.id in job.members else None

        def show(node: Node) -> None:
            def on_line(text: str, transient: bool = False) -> None:
                on_event(Output(name, node.rank, text, transient))

            if (step := step_of(node)) and node.member.running:
                node_scripts.follow(node, step, on_line, wait=follow)
            elif step:
                on_event(note("Node is not running", f"Rank {node.rank}: only what the store kept is shown."))
                for line in tails[node.rank].splitlines() if node.rank < len(tails) and not setup else ():
                    on_line(line)

        nodes = fleet.select(ranks)
        if not any(map(step_of, nodes)):
            raise failure("No logs", f"No {'setup' if setup else 'run'} has started there.", "Run `muster apply`.")
        if follow:
            succeeded(on_each(nodes, show))
            return
        succeeded(on_each([node for node in nodes if node.member.running], Node.connect))
        for node in nodes:
            show(node)


def cancel(name: str, *, state: PathLike | None = None) -> Cancelled:
    """Ends the job or a setup, with every process that it started. The machines keep running."""
    return cancel_job(open_store(state), name)
