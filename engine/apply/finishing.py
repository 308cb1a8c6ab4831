"""What an apply does once its job has ended: fetching the artifacts and perhaps removing the machines."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from muster.engine.agent import idle
from muster.engine.apply.refresh import refreshed
from muster.engine.cluster import Cluster
from muster.engine.events import Report
from muster.engine.jobs import artifacts, history
from muster.engine.nodes import autostop
from muster.engine.nodes.access import Unreachable
from muster.engine.nodes.fleet import Fleet
from muster.engine.plan import origins, teardown
from muster.engine.plan.planner import Request, make_plan
from muster.engine.plans import ClusterPlan
from muster.engine.state.model import ClusterState, StalePlan
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, failure, listed, note

_TRIES = 3


def finish(cluster: Cluster, spec_path: Path | None, report: Report, remove: Callable[[ClusterPlan], None]) -> None:
    """Does nothing while the job runs. `remove` carries out the plan that takes the machines away."""
    for tries_left in reversed(range(_TRIES)):
        try:
            if plan := _prepare(cluster, spec_path, report):
                remove(plan)
            return
        except StalePlan:  # another apply may have followed the same job
            if not tries_left:
                raise


def _prepare(cluster: Cluster, spec_path: Path | None, report: Report) -> ClusterPlan | None:
    """Makes the artifacts safe, and returns the teardown's plan if that is due."""
    store, stored = cluster.store, cluster.store.read(cluster.name)
    if not stored or (stored.complete and not teardown.is_unfinished(stored)):
        return None
    state = refreshed(store, stored, cluster.logins).state
    if state.shares_home:
        _finish_in_shared_home(cluster, state, origins.base_folder(state, spec_path), report)
        return None
    if not state.complete and not _make_safe(cluster, state, origins.base_folder(state, spec_path), report):
        return None
    request = Request(state.spec, state.origin, None, "destroy")
    return replace(make_plan(request, state, cluster.catalog)[0], completes=True)


def _make_safe(cluster: Cluster, state: ClusterState, base: Path, report: Report) -> bool:
    """Fetches the artifacts. Returns whether the machines are to go now."""
    store, is_due = cluster.store, teardown.is_due(state.spec, state.job)
    if not (is_due or any(member.running for member in state.members)):
        return False
    with contextlib.closing(cluster.connect(state)) as fleet:
        if is_due:
            autostop.hold(fleet, autostop.HOLD_SECONDS)
            history.refresh(store, fleet)
        try:
            artifacts.fetch_ended(store, fleet, base, report, again=is_due)
        except MusterError as problem:
            raise MusterError(*problem.diagnostics, *([_machines_stay(state)] if is_due else [])) from None
        if is_due and (others := history.open_jobs(store, state)):
            autostop.hold(fleet, 0)
            detail = f"Job {listed(job.number for job in others)} of {state.name} has yet to end."
            report(note("The machines stay", detail, "They power off after it. The next apply removes them."))
            return False
    return is_due


def _finish_in_shared_home(cluster: Cluster, state: ClusterState, base: Path, report: Report) -> None:
    """Lets the machine go first, since the artifacts can be fetched without it."""
    store, job = cluster.store, state.job
    if not job or job.live:
        return
    if state.members[0].running and (state.spec.teardown == "always" or teardown.is_due(state.spec, job)):
        with contextlib.closing(cluster.connect(state)) as fleet:
            history.refresh(store, fleet)
            if state.spec.uploads:
                artifacts.finish_uploads(fleet, report)
            if not history.open_jobs(store, state):
                with contextlib.suppress(Unreachable):  # it may be off before it can answer
                    fleet.nodes[0].call(idle.switch_off)
                fleet.await_end(report)
        state = refreshed(store, store.require(state.name), cluster.logins).state
    if not (job.interrupted or job.status == "lost") and (state.spec.uploads or artifacts.unfetched(store, state)):
        with contextlib.closing(cluster.connect(state)) as fleet:
            artifacts.fetch_ended(store, fleet, base, report)


def fetch_leftovers(store: Store, fleet: Fleet, report: Report) -> None:
    """Fetches the artifacts of jobs that have run to their end. A failure is only a warning, since the home stays."""
    if any(entry.status in ("succeeded", "failed") for entry in artifacts.unfetched(store, fleet.state)):
        secure_artifacts(store, fleet, report, must_succeed=False)


def secure_artifacts(store: Store, fleet: Fleet, report: Report, *, must_succeed: bool) -> None:
    """Fetches what would go with the machines, once their jobs have been stopped. A failure may be only a warning."""
    state = fleet.state
    try:
        artifacts.fetch_ended(store, fleet, origins.base_folder(state), report)
        if left := [entry.number for entry in artifacts.unfetched(store, state)]:
            detail = f"The head of {state.name} cannot be asked about the artifacts of job {listed(left)}."
            raise failure("Node is not running", detail, f"Run `muster start {state.name}`, and fetch them.")
    except MusterError as problem:
        if must_succeed:
            detail = f"The artifacts of {state.name} are not safe. Its jobs have ended, and no machine was removed."
            kept = note("The machines stay", detail, "Fix that, or give the artifacts up with --abandon-uploads.")
            raise MusterError(*problem.diagnostics, kept) from None
        for diagnostic in problem.diagnostics:
            report(replace(diagnostic, severity="warning"))
    if must_succeed and (
        state.spec.artifacts or any(job.artifacts for job in history.recent_jobs(store, state.name, state))
    ):
        os.sync()  # these are about to be the only copies


def _machines_stay(state: ClusterState) -> Diagnostic:
    detail = f"The artifacts of {state.name} are not safe, so nothing was removed."
    fix = "Fix that, and run the same command: the job does not run again. Machines that can stop do so in an hour."
    return note("The machines stay", detail, fix)
