"""Shows the logs that the nodes keep, or their tails from the store where a node is down."""

from collections.abc import Sequence

from muster.engine.events import Output, Report
from muster.engine.jobs.connect import connected
from muster.engine.nodes import node_scripts
from muster.engine.nodes.fleet import in_parallel, succeeded
from muster.engine.nodes.node import Node
from muster.engine.state.store import Store
from muster.schemas.diagnostics import failure, note


def show_logs(store: Store, name: str, ranks: Sequence[int] | None, report: Report, *, setup: bool, wait: bool) -> None:
    with connected(store, store.require(name)) as fleet:
        state = fleet.state
        job, tails = state.job, store.log_tails(state)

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
                report(Output(name, node.rank, text, transient))

            if (step := step_of(node)) and node.member.running:
                node_scripts.follow(node, step, on_line, wait=wait)
            elif step:
                report(note("Node is not running", f"Rank {node.rank}: only what the store kept is shown."))
                for line in tails[node.rank].splitlines() if node.rank < len(tails) and not setup else ():
                    on_line(line)

        nodes = fleet.select(ranks)
        if not any(map(step_of, nodes)):
            raise failure("No logs", f"No {'setup' if setup else 'run'} has started there.", "Run `muster apply`.")
        if wait:
            succeeded(in_parallel(nodes, show))
            return
        succeeded(in_parallel([node for node in nodes if node.member.running], Node.connect))
        for node in nodes:
            show(node)
