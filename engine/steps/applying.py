"""What the steps work with during an apply: one `Applying` for the cluster, and a `HostApply` for each host."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from muster.engine.changes import RunChange, ScriptChange, StepChange
from muster.engine.cluster import Cluster
from muster.engine.events import Progress, Report
from muster.engine.nodes.environment import Environment
from muster.engine.nodes.fleet import Fleet
from muster.engine.nodes.node import Call, Node
from muster.engine.plans import ClusterPlan
from muster.engine.state.model import Host, Job, Member
from muster.engine.state.step_fingerprints import access_fingerprint
from muster.engine.state.transaction import Transaction
from muster.engine.steps.file_transfer import FileTransfer
from muster.schemas.diagnostics import MusterError


@dataclass
class Applying:
    plan: ClusterPlan
    cluster: Cluster
    transaction: Transaction
    fleet: Fleet
    transfer: FileTransfer
    report: Report
    scratch: Callable[[], Path]
    follows_job: bool
    changes: list[StepChange] = field(default_factory=list)
    secrets: dict[str, str] = field(default_factory=dict)
    masks: dict[str, str] = field(default_factory=dict)  # by secret, the text to hide
    next_job: Job | None = None
    head_archive: Path | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)  # for what one host does for all

    def change(self, step: str) -> StepChange | None:
        return next((change for change in self.changes if change.type == step), None)

    def changes_on(self, member: Member) -> dict[str, StepChange]:
        """Returns a host's changes, by step."""
        return self._changes_by_rank.get(member.rank, {})

    @cached_property
    def _changes_by_rank(self) -> dict[int, dict[str, StepChange]]:
        found: dict[int, dict[str, StepChange]] = {}
        for change in self.changes:
            for rank in change.ranks:
                found.setdefault(rank, {})[change.type] = change
        return found

    @cached_property
    def environment(self) -> Environment:
        return Environment(self.fleet)

    @cached_property
    def access_fingerprint(self) -> str:
        return access_fingerprint(self.plan.spec, self.fleet.state.members)

    @property
    def resumes_job(self) -> bool:
        return isinstance(change := self.change("run"), RunChange) and change.start == "resume"

    def exports_for(self, step: str) -> str:
        """Returns what setup or run gets beyond a login."""
        job = self.next_job or self.transaction.state.job
        for_job = self.environment.for_job(job.number, job.task_id) if job and self.plan.spec.run else ""
        return for_job + self.environment.for_step(step, self.secrets)


class HostApply:
    """One host on its way through the steps. Its `record` is stored even if a later step fails."""

    def __init__(self, applying: Applying, node: Node, record: Host) -> None:
        self.applying, self.node, self.record, self.spec = applying, node, record, applying.plan.spec
        self.changes = applying.changes_on(node.member)

    @property
    def scripts(self) -> list[ScriptChange]:
        """The scripts that are to run on this host, the job's included."""
        return [change for change in self.changes.values() if isinstance(change, ScriptChange)]

    def say(self, step: str, detail: str = "") -> None:
        self.applying.report(Progress(self.spec.name, self.node.rank, step, "started", detail))

    @contextlib.contextmanager
    def progress(self, step: str) -> Iterator[list[str]]:
        """Reports the block's start and end. What it adds to the list is shown at the end."""
        detail: list[str] = []
        self.say(step)
        try:
            yield detail
        except MusterError:
            self.applying.report(Progress(self.spec.name, self.node.rank, step, "failed"))
            raise
        self.applying.report(Progress(self.spec.name, self.node.rank, step, "done", "".join(detail)))

    def calls_to_end_old_scripts(self) -> list[Call]:
        """Returns the call that ends what earlier scripts left running, if new ones are to start."""
        if not (self.scripts or "run" in self.changes):
            return []
        job = self.applying.transaction.state.job
        kept = [job.step_id] if job and (self.applying.resumes_job or "run" not in self.changes) else []
        return [["make_way", *kept, *(record.id for record in self.record.records)]]
