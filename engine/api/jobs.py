"""jobs, logs and cancel."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from muster.engine.api.job_reports import JobRecord, JobsReport, job_record, jobs_report
from muster.engine.api.targets import PathLike, open_cluster, open_clusters
from muster.engine.events import Report, ignore
from muster.engine.jobs import history
from muster.engine.jobs.cancelled import Cancelled
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, failure, note


def jobs(*targets: PathLike, state: PathLike | None = None) -> JobsReport:
    """Lists the clusters' jobs, even if they are destroyed. The nodes are asked only about those that had not ended."""
    store, names = open_clusters(targets, state)
    records: list[JobRecord] = []
    diagnostics: list[Diagnostic] = []
    for name in names if targets else [stored.name for stored in store.states()]:
        if stored := _stored(store, name):
            stored = _up_to_date(store, stored, diagnostics)
        records += [job_record(entry, name) for entry in history.all_jobs(store, name, stored)]
    return jobs_report(records, diagnostics)


def job_status(name: PathLike, *, job: int | None = None, state: PathLike | None = None) -> JobsReport:
    """Reports one job: by default the last, if there is any."""
    store, name = open_cluster(name, state)
    diagnostics: list[Diagnostic] = []
    if stored := _stored(store, name):
        stored = _up_to_date(store, stored, diagnostics)
    found = [history.find_job(store, name, stored, job)] if job else history.recent_jobs(store, name, stored)[-1:]
    return jobs_report([job_record(entry, name) for entry in found], diagnostics)


def _stored(store: Store, name: str) -> ClusterState | None:
    """Returns the cluster, or None if it is destroyed. Raises if it never was."""
    if not (stored := store.read_without_manifests(name)) and not store.history(name):
        raise store.no_such_cluster(name)
    return stored


def _up_to_date(store: Store, stored: ClusterState, diagnostics: list[Diagnostic]) -> ClusterState:
    job = stored.job
    is_open = job and (job.live or job.status == "ended" or job.may_have_exited) and not stored.complete
    if not (is_open or history.open_jobs(store, stored)):
        return stored
    from muster.engine.apply.refresh import refreshed
    from muster.engine.cluster import Cluster
    from muster.engine.nodes.logins import QUICK_LOGIN_TIMEOUT, Logins

    try:
        with Logins() as logins:
            seen = refreshed(store, stored, logins)
            stored = seen.state
            diagnostics += seen.diagnostics
            cluster = Cluster.of(store, stored, logins)
            with contextlib.closing(cluster.connect(stored, QUICK_LOGIN_TIMEOUT, only_looks=True)) as fleet:
                history.refresh(store, fleet)
    except MusterError as problem:
        diagnostics += (replace(found, severity="warning") for found in problem.diagnostics)
        diagnostics.append(note("Shown as last seen", f"The jobs of {stored.name} may have moved on."))
    return stored


def logs(
    name: PathLike,
    *,
    state: PathLike | None = None,
    job: int | None = None,
    ranks: Sequence[int] | None = None,
    follow: bool = False,
    setup: bool = False,
    tail: int | None = None,
    timestamps: bool = False,
    download: PathLike | None = None,
    on_event: Report = ignore,
) -> None:
    """Passes each line of a job's logs to `on_event`, or writes them to files in `download`.

    The default is the last job. With `follow`, it returns when the job ends.
    """
    from muster.engine.apply.refresh import refreshed
    from muster.engine.jobs.logs import LogReader, Wanted

    if setup and job is not None:
        raise failure("Conflicting flags", "Setup is no job, so --setup takes no --job.", "Keep one.")
    store, name = open_cluster(name, state)
    folder = None if download is None else Path(os.path.expanduser(download))  # noqa: PTH111
    if (stored := _stored(store, name)) and stored.is_ordered:
        stored = refreshed(store, stored).state
    reader = LogReader(store, name, stored, Wanted(ranks, follow, tail, timestamps, folder), on_event)
    if setup:
        reader.show_setup()
    else:
        reader.show_job(job)


def cancel(
    name: PathLike, *, state: PathLike | None = None, jobs: Sequence[int] = (), everything: bool = False
) -> Cancelled:
    """Ends the spec's job or a setup, or else those `jobs`, or `everything`. The machines keep running."""
    from muster.engine.jobs.cancel import cancel_chosen

    return cancel_chosen(*open_cluster(name, state), jobs, everything=everything)
