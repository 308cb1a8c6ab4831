"""A plan: what to do and why. It is stored in saved plans: add fields with defaults, and never rename one."""

from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import replace

from muster.engine.files.file_tree import FileTree
from muster.engine.state.model import FORMAT_VERSION, ClusterState, HostScript, Machine, Origin, StepInputs
from muster.engine.state.model import StalePlan as StalePlan
from muster.schemas.diagnostics import Diagnostic
from muster.schemas.spec import ClusterSpec, Value
from muster.stacks.machines import Resource, Site
from muster.stacks.provider import Candidate

Action = Literal["create", "update", "restart", "replace", "delete", "stop", "start", "sync", "mount", "setup", "run"]
Risk = Literal["loses_disk", "interrupts_job", "opens_to_world", "never_stops"]
Mode = Literal["apply", "destroy", "stop", "start"]

ON_HOSTS = ("access", "ready", "checkout", "sync", "mount", "initialize", "container", "setup", "start", "run")
"""The types of change that are made over SSH. `settings` is only recorded, and the rest are Pulumi's."""


class Change(Value, frozen=True):
    address: str
    type: str
    action: Action
    reason: str
    before: dict[str, Any] | None = None
    after: dict[str, Any] | None = None
    ranks: tuple[int, ...] = ()
    risks: tuple[Risk, ...] = ()

    @property
    def is_infrastructure(self) -> bool:
        return self.type not in (*ON_HOSTS, "settings")

    @property
    def disrupts(self) -> bool:
        """Whether it ends the processes on a machine."""
        return self.type == "node" and self.action in ("restart", "replace", "delete", "stop")


class ClusterPlan(Value, frozen=True):
    """Apply does this and decides nothing again."""

    mode: Mode
    cloud: str
    origin: Origin
    spec: ClusterSpec
    basis: str | None  # of the state that it was planned from
    candidates: tuple[Candidate, ...] = field(name="placements")  # where it may be made, in order
    machines: tuple[Machine, ...]  # as they will be, in rank order; those to be made have no id
    resources: tuple[Resource, ...]
    changes: tuple[Change, ...]
    files: str | None = None  # the fingerprint of the local files, when they were read
    held: tuple[str, ...] = ()
    setup: StepInputs | None = None
    run: StepInputs | None = None
    resumes_job: bool = False  # the run is one that an interrupted apply may already have started
    rechecks_job: bool = False  # the run is skipped if the nodes show that the last one did finish
    resends_files: bool = False
    cost_before: float | None = None
    cost_after: float | None = None
    other_clouds: tuple[str, ...] = ()  # that the spec would also have run on
    repairs: bool = False  # it was planned from a survey for drift, which apply repeats
    orphaned: bool = False  # it is destroyed because its file has gone
    wakes: bool = False  # autostop had powered it off
    recovers: bool = False  # its job is a preempted task's next try
    scripts: dict[str, StepInputs] = {}  # a service's, by GROUP/KIND
    uses_snapshot: bool = field(default=False, name="uses_kept_files")  # what it syncs comes from the store
    max_hourly_cost: float | None = None  # the cap on the whole store, which apply checks again

    @property
    def name(self) -> str:
        return self.spec.name

    def machines_at(self, candidate: Candidate) -> tuple[Machine, ...]:
        return tuple(
            replace(machine, shape=candidate.shapes.get(machine.group, machine.shape)) for machine in self.machines
        )

    def inputs_of(self, group: str, kind: HostScript) -> StepInputs | None:
        return self.scripts.get(f"{group}/{kind}", self.setup if kind == "setup" else None)

    def first_state(self, lineage: str, site: Site) -> ClusterState:
        return ClusterState(FORMAT_VERSION, self.name, lineage, 0, self.cloud, self.origin, self.spec, site)

    def change(self, kind: str) -> Change | None:
        return next((change for change in self.changes if change.type == kind), None)


class Plan(Struct, frozen=True):
    clusters: tuple[ClusterPlan, ...]
    diagnostics: tuple[Diagnostic, ...]
    state: str | None  # the store's address, if one was named
    spec_paths: dict[str, Path] = {}
    trees: dict[str, FileTree] = {}
    given_secrets: dict[str, dict[str, str]] = {}  # by cluster, and never saved
    destroyed: tuple[str, ...] = ()  # a killed destroy may have left their keys or lock

    def __repr__(self) -> str:
        """Without the secrets."""
        return f"Plan(clusters={self.clusters!r}, diagnostics={self.diagnostics!r}, state={self.state!r})"

    @property
    def names(self) -> list[str]:
        return [cluster.name for cluster in self.clusters]

    @property
    def changes(self) -> tuple[Change, ...]:
        return tuple(change for cluster in self.clusters for change in cluster.changes)
