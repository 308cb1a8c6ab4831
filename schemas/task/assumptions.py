"""Finds what a script expects from SkyPilot and muster does not provide, before any machine is paid for."""

import re
from collections.abc import Iterator

from muster.schemas.diagnostics import Diagnostic, did_you_mean, warning
from muster.schemas.document import Field
from muster.schemas.scripts import without_comments
from muster.schemas.spec import ClusterSpec

_PER_STEP = ("NODE_RANK", "NODE_IPS", "NUM_GPUS_PER_NODE")
PROVIDED = (
    *(f"SKYPILOT_{step}{name}" for step in ("", "SETUP_") for name in _PER_STEP),
    *(f"SKYPILOT_{name}" for name in ("NUM_NODES", "TASK_ID", "CLUSTER_INFO", "USER", "INTERNAL_JOB_ID")),
)
_READ = re.compile(r"\$(?:(SKYPILOT_\w+)|\{(SKYPILOT_\w+)(?!\w|:?[-=+]))")  # and not with a default
_TEMPLATES = re.compile(r"(?<![\w-])sky_templates(?![\w-])")


def check_scripts(root: Field, spec: ClusterSpec) -> Iterator[Diagnostic]:
    """Yields warnings, not errors, since a script may never reach such a line."""
    scripts = {step: without_comments(root[step].text) for step in ("setup", "run")}
    both = "\n".join(scripts.values())
    defined = {*PROVIDED, *spec.envs, *spec.unfilled_envs, *spec.secrets, *re.findall(r"\b(SKYPILOT_\w+)=", both)}
    targets = [*(mount.target for mount in spec.mounts), *(bucket.target for bucket in spec.buckets)]
    has_templates = any(target == "~" or _TEMPLATES.search(target) for target in targets)
    for step, script in scripts.items():
        if not has_templates and (found := _TEMPLATES.search(script)):
            detail = f"{_location(step, found)} uses ~/sky_templates, which only SkyPilot puts on its nodes."
            fix = "Copy what it needs with file_mounts, or write out its commands. For Ray, use a Ray cluster file."
            yield warning("Not provided", detail, fix, at=(step,))
        for found in _READ.finditer(script):
            if (name := found[1] or found[2]) in defined:
                continue
            defined.add(name)
            if name.startswith("SKYPILOT_JOBGROUP_"):
                why, fix = "and muster has no job groups", "Run the tasks as ranks of one cluster, or set it in envs."
            else:
                why, fix = "which is not set", f"{did_you_mean(name, PROVIDED)} If it is needed, set it in envs."
            yield warning("Not provided", f"{_location(step, found)} reads {name}, {why}.", fix.lstrip(), at=(step,))


def _location(step: str, found: re.Match[str]) -> str:
    line = found.string.count("\n", 0, found.start()) + 1
    return f"Line {line} of {step}"
