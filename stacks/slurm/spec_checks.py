"""What a plan says of a spec for Slurm, without a look at the cluster."""

import re
from collections.abc import Iterator

from muster.schemas.diagnostics import Diagnostic, FieldPath, error, listed, no_effect
from muster.schemas.spec import ClusterSpec
from muster.stacks.roleless import buckets_without_keys, field_of
from muster.stacks.unused_keys import unused_keys

# ssh puts a host's name into a ProxyCommand's shell line as it is, and takes a leading dash for an option.
PLAIN_NAME = re.compile(r"\w[\w.@,+-]*", re.ASCII)

_USED = ("cloud", "region", "zone", "accelerators", "cpus", "memory")
_USED_FOR_AUTOSTOP = ("idle_minutes", "autostop_down", "autostop_waits_for")


def check(spec: ClusterSpec, applied: ClusterSpec | None) -> list[Diagnostic]:
    found = [*_on_names(spec), *_on_paths(spec), *_on_unused_keys(spec), *buckets_without_keys(spec, "Slurm's nodes")]
    if applied and applied.slurm.workdir != spec.slurm.workdir:
        detail = f"The files of {spec.name} are where its first apply put them, and muster never moves them."
        fix = "Put it back, or fetch what you need and destroy the cluster first."
        found.append(error("The workdir cannot change", detail, fix, at=("config", "slurm", "workdir")))
    return list(dict.fromkeys(found))


def _on_names(spec: ClusterSpec) -> Iterator[Diagnostic]:
    for name in (name for choice in spec.choices for name in (choice.region, choice.zone)):
        if name and not PLAIN_NAME.fullmatch(name):
            detail = f'"{name}" is not the name of a login node or of a partition.'
            yield error("Invalid value", detail, "Write it like slurm/hpc/gpu", at=("resources", "infra"))
    for choice in spec.choices:
        if choice.zone and spec.slurm.sbatch_options.get("partition") not in (None, choice.zone):
            detail = f"infra names the partition {choice.zone}, which wins."
            yield no_effect(detail, at=("config", "slurm", "sbatch_options", "partition"))


def _on_paths(spec: ClusterSpec) -> Iterator[Diagnostic]:
    targets: list[tuple[str, FieldPath]] = [(mount.target, mount.field) for mount in spec.mounts]
    targets += [(bucket.target, field_of(bucket)) for bucket in spec.bucket_mounts]
    for target, at in targets:
        if target.startswith("/"):
            detail = f"Making {target} on every node takes root, which Slurm's users lack."
            fix = f"Use ~{target}, here and in the scripts. config.slurm.workdir puts that home on any shared disk."
            yield error("A mount needs root", detail, fix, at=at)
    for path in (*(artifact.path for artifact in spec.artifacts), *(upload.target for upload in spec.uploads)):
        if path.startswith("/"):
            detail = f"{path} is outside the cluster's home, and so may go with the allocation."
            yield error("Invalid artifact", detail, "Write it below ~, or link to it from there.", at=("artifacts",))


def _on_unused_keys(spec: ClusterSpec) -> Iterator[Diagnostic]:
    in_choices = (key for choice in spec.choices for key in unused_keys(choice, *_USED, *_USED_FOR_AUTOSTOP))
    if unused := list(dict.fromkeys(in_choices)):
        detail = f"Slurm chooses the nodes, whatever is asked by {listed(unused, most=len(unused))}."
        fix = "To narrow its choice, name a partition, or set config.slurm.sbatch_options."
        if "ports" in unused:
            fix += " `muster forward` reaches a port."
        yield no_effect(detail, fix, at=("resources", unused[0]))
    if unused := unused_keys(spec.network):
        detail = f"Nodes are reached through the login node, whatever is asked by {listed(unused, most=len(unused))}."
        yield no_effect(detail, at=("network", unused[0]))
    if (container := spec.groups[0].container) and container.run_options:
        fix = "Set APPTAINER_BIND and the like in envs."
        yield no_effect("run_options are Docker's, which Slurm's nodes lack.", fix, at=("config", "docker"))
