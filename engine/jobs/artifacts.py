"""Brings jobs' artifacts to their local folders, and sees that those for buckets have arrived."""

import os
from collections.abc import Sequence
from pathlib import Path

from muster.engine.agent import artifacts
from muster.engine.events import Progress, Report
from muster.engine.files.fetched import Destination
from muster.engine.jobs import history
from muster.engine.nodes.downloads import Download
from muster.engine.nodes.fleet import Fleet, succeeded
from muster.engine.nodes.node import Node
from muster.engine.nodes.tasks import on_each
from muster.engine.state.ledger import Entry, Ledger, entry_of
from muster.engine.state.store import Store
from muster.schemas.diagnostics import counted, failure, listed, warning
from muster.schemas.spec import Artifact


def fetch_ended(store: Store, fleet: Fleet, base: Path, report: Report, *, again: bool = False) -> None:
    """Makes safe the artifacts of each job that has ended. `again` also checks those of the spec's job once more."""
    state = fleet.state
    if not may_have_artifacts(store, fleet):
        return
    running = [node for node in fleet.nodes if node.member.running]
    if state.spec.uploads:
        succeeded(on_each(running, lambda node: node.call(artifacts.send_pending)))
    found = succeeded(on_each(running, lambda node: node.call(artifacts.unfetched, bool(state.spec.artifacts))))
    steps = {step for unfetched in found for step in unfetched}
    if (own := entry_of(state)) and not own.is_open and (again or own.step in steps):
        _fetch(fleet, own, state.spec.artifacts, base, report)
    if any(step.startswith("job-") for step in steps):
        history.refresh(store, fleet)
        for entry in Ledger(store, state.name).everything():
            if entry.step in steps and entry.is_submitted and not entry.is_open:
                _fetch(fleet, entry, entry.artifacts, base, report)


def may_have_artifacts(store: Store, fleet: Fleet) -> bool:
    spec = fleet.state.spec
    return bool(spec.artifacts or spec.uploads) or any(entry.artifacts for entry in Ledger(store, spec.name).recent())


def fetch_one(fleet: Fleet, entry: Entry, wanted: Sequence[Artifact], base: Path, report: Report) -> None:
    """Fetches a job's artifacts, and uploads those that go to buckets, even while it runs."""
    if fleet.state.spec.uploads:
        running = [node for node in _nodes_of(fleet, entry) if node and node.member.running]
        succeeded(on_each(running, lambda node: node.call(artifacts.send, entry.step)))
    _fetch(fleet, entry, wanted, base, report)


def _nodes_of(fleet: Fleet, entry: Entry) -> list[Node | None]:
    job = fleet.state.job
    return fleet.by_id(entry.hosts if entry.is_submitted else job.members if job else ())


def _fetch(fleet: Fleet, entry: Entry, wanted: Sequence[Artifact], base: Path, report: Report) -> None:
    """Fetches one job's artifacts from each of its ranks. Relative folders start at `base`."""
    name, nodes = fleet.state.name, _nodes_of(fleet, entry)
    downloads: dict[Artifact, list[Download]] = {artifact: [] for artifact in wanted}

    def fetch_rank(rank: int) -> None:
        if not ((node := nodes[rank]) and node.member.machine.id):
            report(warning("Artifacts not fetched", f"Rank {rank} of job {entry.number} has gone, with its disk."))
        elif not node.member.running:
            detail = f"Rank {rank} of job {entry.number} is stopped, and its artifacts are on its disk."
            raise failure("Node is not running", detail, f"Run `muster start {name}`, and fetch again.")
        else:
            below = artifacts.subfolder(rank, len(nodes), entry.number if entry.is_submitted else None)
            for artifact in wanted:
                destination = Destination(folder_of(artifact, base), below, name)
                downloads[artifact] += filter(None, [_download(node, entry, artifact, destination, report)])
            if not entry.is_open and set(wanted) >= set(entry.artifacts):
                node.call(artifacts.mark_fetched, entry.step)

    if not (wanted and nodes):
        return
    succeeded(on_each(range(len(nodes)), fetch_rank))
    for artifact, done in downloads.items():
        path = artifact.path.removeprefix(f"{fleet.state.spec.script_folder}/")
        if not done:
            report(warning("No such artifact", f"Job {entry.number} of {name} has made no {path}."))
            continue
        folder = folder_of(artifact, base) / (f"job-{entry.number}" if entry.is_submitted else "")
        size = f"{counted(sum(each.files for each in done), 'file')}, {sum(each.size for each in done) / 1e6:,.1f} MB"
        report(Progress(name, None, "fetch", "done", f"{path} is in {os.path.relpath(folder)} ({size} fetched)"))


def folder_of(artifact: Artifact, base: Path) -> Path:
    return Path(os.path.normpath(base / os.path.expanduser(artifact.folder)))  # noqa: PTH111


def _download(
    node: Node, entry: Entry, artifact: Artifact, destination: Destination, report: Report
) -> Download | None:
    if not (listing := node.call(artifacts.listing, entry.step, artifact.path)):
        return None
    download = Download(node, listing, destination)
    try:
        with destination:
            download.run()
    except OSError as problem:
        detail = f"{os.path.relpath(problem.filename or destination.folder)}: {problem.strerror}."
        raise failure("Cannot fetch the artifacts", detail, "Check the path, its rights and the disk.") from None
    if destination.beside:
        detail = f"{os.path.relpath(destination.folder)} has its own {listed(destination.beside, most=10)}."
        report(warning("Local files kept", f"{detail} The node's went to {listed(destination.beside.values())}."))
    if download.changing:
        detail = f"Rank {node.rank} kept writing to {listed(download.changing)}."
        if not entry.is_open:
            raise failure("Cannot fetch the artifacts", detail, "End what the job has left running, and fetch again.")
        report(warning("Not fetched yet", detail))
    return download
