"""Leaves the steps as an order, for a machine that is still in a queue and will carry them out with no client."""

import contextlib
from collections.abc import Iterator

from msgspec.structs import replace

from muster.engine.agent import order_desk, order_progress, ssh_files
from muster.engine.agent.messages import request
from muster.engine.apply.hosts import store_intent
from muster.engine.apply.secrets import for_masking
from muster.engine.cluster import Cluster
from muster.engine.files import snapshots
from muster.engine.jobs.orders import await_start
from muster.engine.nodes.fleet import Fleet
from muster.engine.nodes.node import Visitor
from muster.engine.nodes.sources import Source
from muster.engine.state import orders
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.lock import now
from muster.engine.state.model import ClusterState, StalePlan
from muster.engine.state.transaction import Transaction
from muster.engine.steps import STEPS
from muster.engine.steps.step import Applying, HostApply
from muster.schemas.diagnostics import Diagnostic, MusterError, error, note


@contextlib.contextmanager
def visiting(cluster: Cluster, transaction: Transaction, fleet: Fleet, *, is_new: bool) -> Iterator[None]:
    """Keeps a visitor in the home, by which a machine that starts meanwhile knows that its order is on its way.

    If the block fails, a new machine is given up, or it would start for nothing.
    """
    assert fleet.visitor
    try:
        fleet.visitor.connect()
        yield
    except Exception:
        if is_new:
            with contextlib.suppress(MusterError):  # it also ends by itself
                transaction.confirm()
                identity = transaction.state.identity
                cluster.provisioner.remove(identity, cluster.provisioner.observe(identity))
                transaction.save(with_live_machines(transaction.state, []))
        raise
    finally:
        fleet.visitor.close()


def leave_order(applying: Applying, *, is_new: bool) -> None:
    """Sends the files, and leaves the rest."""
    visitor = applying.fleet.visitor
    assert visitor
    applying.changes = applying.plan.step_changes
    applying.masks = for_masking(applying.plan.spec, applying.secrets)
    visitor.hide(applying.masks.values())
    if not is_new:
        _withdraw(applying, visitor)
    store_intent(applying)
    _leave(applying, visitor)


def note_on_wait(cluster: Cluster, state: ClusterState) -> Diagnostic:
    """Says what the machine waits for. It is asked again, since a scheduler has no reason at first."""
    with contextlib.suppress(MusterError):
        state = cluster.refresh_machines(state)
    name, reason = state.name, state.machines[0].pending
    detail = f"{reason}. " if reason else ""
    fix = f"`muster logs {name} -f` follows it, and `muster cancel {name}` takes it back."
    return note("Submitted", f"{detail}{name} goes on by itself, with no client attached.", fix)


def abandon_order(applying: Applying) -> None:
    """Takes the steps over from a machine that is running, and may still be at its order."""
    if applying.transaction.state.is_ordered:
        applying.transaction.save(orders.reopened(applying.transaction.state))
    applying.fleet.nodes[0].call(order_progress.abandon)


def _withdraw(applying: Applying, visitor: Visitor) -> None:
    transaction = applying.transaction
    before = transaction.state
    transaction.save(orders.reopened(before))  # first, or a crash would leave an empty plan and no order
    if not visitor.call(order_desk.withdraw, before.machines[0].key):
        transaction.save(await_start(applying.cluster, before, applying.report))
        raise StalePlan(error("The plan is stale", f"The machine of {before.name} has just started.", "Plan again."))
    if (job := transaction.state.job) and job.live and not applying.resumes_job:
        transaction.save_job(replace(job.cancelled_with_machine(), started_at=now(), ended_at=now()))


def _leave(applying: Applying, visitor: Visitor) -> None:
    fleet, transaction = applying.fleet, applying.transaction
    host = HostApply(applying, visitor, transaction.state.members[0].host)
    stages = [stage for step in STEPS for stage in step.order(host)]
    applying.transfer.finish()
    job = applying.next_job.step_id if applying.next_job and applying.change("run") else ""
    members, variables = [node.member.id for node in fleet.nodes], [*map(applying.environment.for_login, fleet.nodes)]
    order = order_desk.Order(fleet.state.name, members, fleet.keys.peer.private(), variables, stages, job)
    visitor.defer(request(ssh_files.admit, [fleet.keys.client.public, fleet.keys.peer.public, *host.spec.ssh_keys]))
    visitor.call(order_desk.leave, fleet.state.machines[0].key, visitor.offer(Source.of_value(order)))
    transaction.save(orders.with_order(transaction.state, host.record))
    if applying.change("sync"):
        snapshots.drop_unused(transaction)
