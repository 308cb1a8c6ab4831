"""Follows an order through the queue and its steps, and cancels one. The machine needs neither to carry it out."""

import contextlib
import dataclasses
import time

from msgspec.structs import replace

from muster.engine.agent import order_desk, order_progress, steps
from muster.engine.agent.messages import request
from muster.engine.agent.order_progress import Event
from muster.engine.cluster import Cluster
from muster.engine.events import Output, Progress, Report
from muster.engine.jobs.cancelled import Cancelled
from muster.engine.nodes import node_scripts
from muster.engine.nodes.fleet import Fleet, succeeded
from muster.engine.nodes.tasks import on_each
from muster.engine.state import orders
from muster.engine.state.live_machines import with_live_machines
from muster.engine.state.lock import RECORDING, Locked, now
from muster.engine.state.model import ClusterState
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, failure
from muster.stacks import retry
from muster.stacks.errors import CloudError

_BETWEEN_LOOKS = retry.exponential(2, 60)  # a scheduler serves a whole site, and a start is noticed without it
_PATIENCE = 900  # seconds for which it may fail to answer


def follow(cluster: Cluster, stored: ClusterState, report: Report) -> ClusterState:
    """Waits until the order has been carried out, and returns the state then. Raises if it was not."""
    started = await_start(cluster, stored, report)
    state = _as_stored_now(cluster, stored, started)
    with contextlib.closing(cluster.connect(state)) as fleet:
        fleet.report_to(report)
        if (progress := _follow_steps(fleet, report)).status != "done":
            _as_stored_now(cluster, stored, started)
            raise _failure_of(cluster, stored, fleet, progress)
    done = orders.settled(state, progress)
    with contextlib.suppress(Locked), Transaction(cluster.store, state.name, RECORDING) as transaction:
        current = transaction.current
        if current and current.is_ordered and _is_same_order(current, state) and done.machines[0].id:
            transaction.save(orders.settled(_with_machine_of(current, state), progress))
    return done


def await_start(cluster: Cluster, state: ClusterState, report: Report) -> ClusterState:
    """Reports each new reason, and returns the state once its machine is no longer pending."""
    said, looks, answered_at = None, 0, time.monotonic()
    while state.is_pending:
        if (reason := state.machines[0].pending) != said:
            report(Progress(state.name, None, "queue", "started", said := reason or ""))
        looks += 1
        try:
            cluster.provisioner.await_start(state.identity, _BETWEEN_LOOKS(looks))
            state, answered_at = cluster.refresh_machines(state), time.monotonic()
        except CloudError as problem:
            if problem.kind != "transient" or time.monotonic() - answered_at > _PATIENCE:
                raise
            retry.sleep(_BETWEEN_LOOKS(looks))
    if said and state.machines[0].id:
        report(Progress(state.name, None, "queue", "done"))
    return state


def _is_same_order(one: ClusterState, other: ClusterState) -> bool:
    def named(state: ClusterState) -> object:
        return state.lineage, [machine.key for machine in state.machines], state.job and state.job.number

    return named(one) == named(other)


def _with_machine_of(state: ClusterState, seen: ClusterState) -> ClusterState:
    """Returns the state with what has been seen of its machine."""
    (ours,), (live,) = state.machines, seen.machines
    pairs = zip(ours.hosts, live.hosts, strict=True)
    hosts = tuple(replace(host, endpoint=found.endpoint, host_key=found.host_key) for host, found in pairs)
    return replace(state, machines=(replace(ours, id=live.id, pending=None, expires_at=live.expires_at, hosts=hosts),))


def _as_stored_now(cluster: Cluster, before: ClusterState, started: ClusterState) -> ClusterState:
    """Reads the state again, since no lock was held during the wait."""
    current = cluster.store.read_without_manifests(before.name)
    if not (current and _is_same_order(current, before)) or current.in_progress:
        detail = f"Another command changed {before.name} while this one waited, so this one goes no further."
        raise failure("Cluster changed while pending", detail, f"See `muster status {before.name}`.")
    return _with_machine_of(current, started)


def _follow_steps(fleet: Fleet, report: Report) -> order_progress.Progress:
    name, known = fleet.state.name, 0
    while True:
        progress = fleet.nodes[0].call(order_progress.await_news, known)
        for event in progress.events[known:]:
            report(Progress(name, event.rank, event.stage, event.status))
            if (event.stage, event.status) == ("setup", "started"):
                _show_setup(fleet, event.rank, report)
        if progress.status != "open":
            return progress
        known = len(progress.events)


def _show_setup(fleet: Fleet, rank: int, report: Report) -> None:
    node = fleet.nodes[rank]
    if record := node.member.host.setup:
        node_scripts.follow(node, record.id, lambda *line: report(Output(fleet.state.name, rank, *line)))


def _failure_of(cluster: Cluster, before: ClusterState, fleet: Fleet, progress: order_progress.Progress) -> MusterError:
    name, machine_id = before.name, before.machines[0].id
    if progress.status == "cancelled":
        return failure(
            "Setup cancelled", f"Another command cancelled the setup of {name}.", "Apply again to run it anew."
        )
    if progress.status == "lost":
        is_gone = machine_id and not cluster.refresh_machines(before).machines[0].id
        why = "Another command may have cancelled it."
        if machine_id and is_gone:
            why = cluster.provisioner.why_lost(before.identity, machine_id)
        return failure("The job did not start", f"{name} was cut off before its job. {why}".rstrip(), "Apply again.")
    failed = next((event for event in progress.events if event.status == "failed"), None)
    if failed and Event("setup", failed.rank, "started") in progress.events and failed.stage == "setup":
        node = fleet.nodes[failed.rank]
        return node_scripts.failure_of(node, name, node.member.host.records[0].id)
    problem = fleet.nodes[0].masker().text(progress.problem.encode(errors="replace"))[-2000:]
    return failure("A node refused a step", problem, "Fix that, and apply again.")


def _cancel_steps(transaction: Transaction, fleet: Fleet) -> Cancelled | None:
    """Ends an order that its machine has taken. Returns None if that is over, or the machine has gone."""
    head, state = fleet.nodes[0], fleet.state
    was_open = head.call(order_progress.read).status == "open"
    if was_open:
        head.call(order_progress.abandon)
    if (progress := head.call(order_progress.read)).status == "done" or not was_open:
        transaction.save(orders.settled(state, progress))
        return None
    transaction.save(orders.settled(state, dataclasses.replace(progress, status="cancelled")))
    scripts = [record.id for record in head.member.host.records]
    scripts += [state.job.step_id] if state.job and state.job.live else []
    ending = [request(steps.cancel_unfinished, step) for step in scripts]
    succeeded(on_each(fleet.nodes, lambda node: node.call_in_turn(ending)))
    return Cancelled(None, daemons=False, setup=True)


def cancel(transaction: Transaction) -> Cancelled | None:
    """Gives up a machine that is pending, or ends its order. Returns None if any scripts are still to be ended."""
    cluster = Cluster.of(transaction.store, transaction.state)
    live = cluster.provisioner.observe(transaction.state.identity)
    state = with_live_machines(transaction.state, live)
    with contextlib.closing(cluster.connect(state)) as fleet:
        if not state.is_pending:
            return _cancel_steps(transaction, fleet) if state.is_ordered else None
        job = state.job if state.job and state.job.live else None
        state = orders.reopened(state) if state.is_ordered else state
        transaction.save(replace(state, job=replace(job.cancelled_with_machine(), ended_at=now())) if job else state)
        cluster.provisioner.remove(state.identity, live)
        transaction.save(with_live_machines(transaction.state, []))
        assert fleet.visitor
        fleet.visitor.call(order_desk.withdraw, state.machines[0].key)  # which holds the secrets
    return Cancelled(job.number if job else None, daemons=False, setup=not job)
