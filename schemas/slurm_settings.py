"""Reads `config.slurm` in a task file, and the table of the same keys in muster.toml."""

import math
import re

from msgspec.structs import replace

from muster.schemas import units
from muster.schemas.diagnostics import Diagnostic, collecting, dotted, failure, no_effect
from muster.schemas.document import Field
from muster.schemas.placeholders import with_placeholders
from muster.schemas.spec import SlurmSettings

_READ = ("sbatch_options", "cpu_partition", "workdir", "container_runtime", "save_time")
_OVERRULED = {  # SkyPilot's files may have these, which it ignores too
    "job-name": "muster finds the allocation by its name.",
    "output": "`muster logs` shows the job's output.",
    "error": "`muster logs` shows the job's output.",
    "nodes": "num_nodes says how many.",
    "no-requeue": "muster always passes it.",
}
_REFUSED = {
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket"), "Use resources.accelerators."),
    **dict.fromkeys(("export", "export-file", "get-user-env"), "Use envs and secrets."),
    **dict.fromkeys(("wrap", "input", "chdir"), "Write that in `run`."),
    **dict.fromkeys(("wait", "test-only", "parsable", "quiet", "help", "usage", "version"), "Remove it."),
    **dict.fromkeys(("clusters", "uid", "gid"), "Name the cluster's login node in `infra: slurm/CLUSTER`."),
    "array": "Apply one spec for each task, or use `muster submit`.",
    "requeue": "Run `muster recover`, which submits a preempted job again.",
    "signal": "The job gets TERM before its time limit. config.slurm.save_time says how long before.",
}
_TIME = re.compile(r"(?:(?P<days>[0-9]{1,4})-)?(?P<clock>[0-9]{1,7}(?::[0-9]{1,7}){0,2})")
_NO_LIMIT = ("unlimited", "infinite", "-1")


def read_slurm_settings(section: Field, base: SlurmSettings, problems: list[Diagnostic]) -> SlurmSettings:
    """Returns `base` with the section's keys on top."""
    for key, field in section.entries().items():
        if field and key not in _READ:
            problems.append(no_effect(f"{dotted(field.path)}: muster does not read it.", at=field.path))
    options = dict(base.sbatch_options)
    for key, field in section["sbatch_options"].entries().items():
        name = key.strip().lstrip("-").replace("_", "-")
        if name in _OVERRULED:
            problems.append(no_effect(f"{dotted(field.path)}: {_OVERRULED[name]}", at=field.path))
        elif not field or field.text.lower() == "false":  # which takes back muster.toml's
            options.pop(name, None)
        else:
            with collecting(problems):
                options[name] = _value_of(name, field)
    save_time = section["save_time"]
    return replace(
        base,
        sbatch_options=options,
        cpu_partition=section["cpu_partition"].text or base.cpu_partition,
        workdir=section["workdir"].text or base.workdir,
        container_runtime=section["container_runtime"].text or base.container_runtime,
        save_seconds=math.ceil(units.seconds(save_time.text)) if save_time else base.save_seconds,
    )


def time_limit(text: str) -> float | None:
    """Returns the seconds of a time in any of sbatch's forms, or None if it is in none. No limit is infinite."""
    if text.lower() in _NO_LIMIT:
        return math.inf
    if not (found := _TIME.fullmatch(text)):
        return None
    parts = [int(part) for part in found["clock"].split(":")]
    weights = (3600, 60, 1) if found["days"] or len(parts) == 3 else (60, 1)
    seconds = sum(part * weight for part, weight in zip(parts, weights, strict=False))
    return 86400 * int(found["days"] or 0) + seconds or math.inf


def _value_of(name: str, field: Field) -> str | None:
    at, text = field.path, field.text.strip()
    if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        detail = f'"{at[-1]}" is not the long name of an option.'
        raise failure("Invalid sbatch option", detail, "Write it like `account: lab`, for -A lab.", at=at)
    # sbatch takes any beginning of a name that only one option has.
    for own, fix in (_REFUSED | _OVERRULED).items():
        if own.startswith(name):
            raise failure("Not supported", f"muster cannot pass --{own} to sbatch.", fix, at=at)
    if not (text and text.isprintable()):
        detail = f"The value of --{name} is empty, or holds a line break or a control character."
        raise failure("Invalid sbatch option", detail, "Use one line, or `true` if it takes no value.", at=at)
    if with_placeholders(text, {}) != text:
        detail = f"{dotted(at)} holds a credential, which all who can list jobs would see."
        raise failure("Credential in an sbatch option", detail, "Pass it as a secret.", at=at)
    if name == "gres" and re.search(r"(^|,)(gres[:/])?gpu\b", text):
        raise failure("Not supported", "muster asks for the GPUs itself.", _REFUSED["gpus"], at=at)
    if name in ("time", "time-min") and time_limit(text) is None:
        fix = "Write minutes, HOURS:MM:SS or DAYS-HH:MM:SS, as in 12:00:00"
        raise failure("Invalid sbatch option", f'"{text}" is not a time that sbatch takes.', fix, at=at)
    return None if text.lower() == "true" else text
