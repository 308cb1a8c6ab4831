"""Ends what runs on a cluster, and leaves its machines as they are."""

from msgspec.structs import replace

from muster.engine.jobs.connect import connected
from muster.engine.jobs.gang import Gang
from muster.engine.jobs.records import save_outcome
from muster.engine.nodes.fleet import in_parallel, succeeded
from muster.engine.nodes.node import Node
from muster.engine.state.model import Job
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction


def cancel(store: Store, name: str) -> Job | None:
    """Ends the job, all that it has left running, and any unfinished setup. Returns the job if it was live."""
    store.require(name)
    with Transaction(store, name, "cancel") as transaction, connected(store, store.require(name)) as fleet:

        def stop_scripts(node: Node) -> None:
            for record in (record for record in node.member.host.records if record.status == "started"):
                node.call("stop_unfinished", record.id)
            if node.member.host.start:
                node.call("end_last_start", "")

        succeeded(in_parallel([node for node in fleet.nodes if node.member.running], stop_scripts))
        if fleet.state.spec.is_service:  # which the next apply starts again
            state = transaction.state
            transaction.save(
                state.with_hosts({m.id: replace(m.host, start=None, serving=False) for m in state.members})
            )
        if not (job := fleet.state.job):
            return None
        gang = Gang(fleet, job)
        succeeded(gang.stop("cancelled"))
        if not (job.live or job.may_have_exited):
            return None
        seen = gang.inspect()
        # A job that is lost or stopped is cancelled too, or `recover` or `start` would bring it back.
        job = replace(seen.job, status="cancelled" if seen.job.status == "lost" else seen.job.status, interrupted=False)
        save_outcome(transaction, job, seen.tails if any(seen.tails) else [])  # a stopped node tells nothing
        return job if job.status == "cancelled" else None
