"""Slurm's catalog. It asks no cluster, so a plan is the same on any machine."""

import math
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from muster.schemas.diagnostics import error, failure
from muster.schemas.spec import SLURM, ClusterSpec, Resources
from muster.stacks.errors import NotThisCloud
from muster.stacks.machines import Resource, Shape, Site, differences
from muster.stacks.provider import Candidate, Capabilities, Catalog, Effect, Proposal
from muster.stacks.slurm import spec_checks

ANY_CLUSTER = SLURM
"""The region of a cluster whose spec names no login node."""
DEFAULT_WORKDIR = "~/.muster/slurm"

_ONLY_FOR_NEW_ALLOCATIONS = ("save_time", "container_runtime")
_CPUS, _CPUS_FOR_A_GPU = 2, 4  # SkyPilot's defaults, which its users' files have come to rely on
_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu", "mincpus", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "exclusive")


class SlurmCatalog(Catalog):
    name, title = SLURM, "Slurm"
    is_billed = has_live_offers = True

    def resolve(self, spec: ClusterSpec) -> ClusterSpec:
        """Makes the nodes one machine, which ends with its job unless the spec says otherwise."""
        if spec.is_service:
            detail = "An allocation has one kind of node, and a Ray cluster file needs a head and workers."
            raise NotThisCloud(error("Not supported", detail, "Write a task file whose `run` starts Ray."))
        (group,), settings = spec.groups, spec.slurm
        choices = tuple(choice for choice in group.choices if choice.cloud in (None, self.name))
        container = group.container and replace(group.container, engine=settings.container_runtime)
        is_kept = settings.outlasts_job or not spec.run or spec.probe or spec.protect
        return replace(
            super().resolve(spec),
            groups=(replace(group, count=1, choices=choices, container=container),),
            slurm=replace(settings, nodes=spec.num_nodes),
            teardown="always" if spec.teardown == "never" and not is_kept else spec.teardown,
        )

    def may_preempt(self, spec: ClusterSpec) -> bool:
        return True

    def nearest(self, wanted: Resources) -> str:
        return "`muster offers --cloud slurm` lists all the partitions."

    def propose(self, spec: ClusterSpec, current: Candidate | None, applied: ClusterSpec | None) -> Proposal:
        (group,) = spec.groups
        candidates = [
            Candidate(Site(choice.region or ANY_CLUSTER), {group.name: _shape(choice, spec)})
            for choice in group.choices
        ]
        if current:
            candidates = [self._least_change(candidates, current, group.name)]
        home = Resource("home", "home", {"workdir": spec.slurm.workdir or DEFAULT_WORKDIR}, on_delete="lose_data")
        return Proposal(tuple(candidates), (home,), tuple(spec_checks.check(spec, applied)))

    def _least_change(self, candidates: list[Candidate], current: Candidate, group: str) -> Candidate:
        site, old = current.site, current.shapes.get(group)
        names = (ANY_CLUSTER, site.region, site.pins.get("host"), site.pins.get("cluster"))
        if not (here := [replace(each, site=site) for each in candidates if each.site.region in names]):
            detail = f"Its files are on {site.pins.get('host') or site.region}, and a cluster never moves by itself."
            fix = "Name that one or none, destroy it first, or give the new one another name with -c."
            raise failure("Cluster is on another Slurm", detail, fix, at=("resources",))
        return min(here, key=lambda each: bool(old and self.effects(old, each.shapes[group])))

    def effects(self, before: Shape, after: Shape) -> Mapping[str, Effect]:
        return {name: "replace" for name in differences(before, after) if name not in _ONLY_FOR_NEW_ALLOCATIONS}

    def capabilities(self, shape: Shape) -> Capabilities:
        reason = "An allocation cannot stop. To end it and keep its files, use `teardown`, autostop or scancel."
        return Capabilities(why_no_stop=reason, has_disk=False)

    def power_off_command(self, shape: Shape) -> str | None:
        return 'bash --norc "$MUSTER_ALLOCATION/halt"'

    def record_command(self, shape: Shape) -> str | None:
        return 'echo "$1" >>"$MUSTER_ALLOCATION/ends"'


open_catalog = SlurmCatalog


def _shape(wanted: Resources, spec: ClusterSpec) -> Shape:
    settings, gpus = spec.slurm, sum(wanted.accelerators.values())
    options, container = dict(settings.sbatch_options), spec.groups[0].container
    in_options = options.pop("partition", None)
    cpus = math.ceil(wanted.cpus.amount) if wanted.cpus else gpus * _CPUS_FOR_A_GPU or _CPUS
    shapes_tasks = any(name in options for name in _CPU_OPTIONS)
    request: dict[str, str | None] = {"nodes": str(spec.num_nodes)}
    if wanted.cpus or not shapes_tasks:
        request["mincpus" if shapes_tasks else "cpus-per-task"] = str(cpus)
    if wanted.memory and not {"mem-per-cpu", "mem-per-gpu"} & options.keys():
        request["mem"] = f"{math.ceil(1024 * wanted.memory.amount * (cpus if wanted.memory.per_cpu else 1))}M"
    given: dict[str, Any] = {
        "partition": wanted.zone or in_options or (None if gpus else settings.cpu_partition),
        **{f"--{name}": True if value is None else value for name, value in (request | options).items()},
        "save_time": settings.save_seconds,
        "container_runtime": container and (container.engine or "the site's"),
    }
    attributes = {name: value for name, value in given.items() if value is not None}
    shape = Shape("allocation", wanted.accelerators, attributes, spec.num_nodes, shares_home=True)
    return replace(shape, hourly_cost=0, stopped_hourly_cost=0)


def options_of(shape: Shape) -> dict[str, str | None]:
    """Returns sbatch's options, by long name, but for those that the preflight finds."""
    named = {name[2:]: value for name, value in shape.attributes.items() if name.startswith("--")}
    return {name: None if value is True else value for name, value in named.items()}
