"""Reads what each node type runs, and in which container."""

import json
import re

from muster.schemas import shared_keys
from muster.schemas.diagnostics import Diagnostic, error, no_effect, warning
from muster.schemas.document import Field
from muster.schemas.ray.defaults import RayFile
from muster.schemas.ray.node_types import HEAD, NodeType
from muster.schemas.spec import Container, Role, Script

TOKEN_FILE = "~/.ray/auth_token"
# Made on the head, so that no plan or state holds it. The workers get it as one of the head's files.
_MAKE_TOKEN = (
    f"[ -s {TOKEN_FILE} ] || (umask 077 && mkdir -p ~/.ray && "
    f"od -An -N32 -tx1 /dev/urandom | tr -d ' \\n' >{TOKEN_FILE})"
)
_AUTOSCALER_FLAG = re.compile(r"""[ \t]*--autoscaling-config(=|\s+(\\\n\s*)?)("[^"]*"|'[^']*'|[^\s;&|)"']+)""")


def has_token(file: RayFile) -> bool:
    return file["auth_mode"].text.lower() != "disabled"


def read_role(file: RayFile, kind: NodeType, problems: list[Diagnostic]) -> Role:
    watch = {step: shared_keys.read_watch(file["watch"][step], problems) for step in ("setup", "run")}
    initialize = file["initialization_commands"]
    if kind.group == HEAD:
        setup = [_MAKE_TOKEN] if has_token(file) else []
        setup += _texts(file["setup_commands"], file["head_setup_commands"])
        start = file["head_start_ray_commands"]
    else:
        initialize, own = kind.keys["initialization_commands"] or initialize, kind.keys["worker_setup_commands"]
        setup = _texts(own) if own else _texts(file["setup_commands"], file["worker_setup_commands"])
        start = file["worker_start_ray_commands"]
    return Role(
        name=kind.group,
        initialize=_script(_texts(initialize), watch["setup"]),
        setup=_script(setup, watch["setup"]),
        start=_script([_without_autoscaler(item, problems) for item in start.items()], watch["run"]),
        variables=_variables(kind),
    )


def _texts(*sections: Field) -> list[str]:
    return [item.text for section in sections for item in section.items()]


def _script(commands: list[str], watch: tuple[str, ...] | None) -> Script | None:
    items = tuple(command.rstrip("\n") for command in commands if command.strip())
    return Script("\n".join(items), watch, items) if items else None


def _without_autoscaler(item: Field, problems: list[Diagnostic]) -> str:
    command, found = _AUTOSCALER_FLAG.subn("", item.text)
    if found:
        detail = "--autoscaling-config is left out of this command, since muster owns the node count."
        problems.append(warning("Ray's autoscaler is not started", detail, "Remove the flag.", at=item.path))
    return command


def _variables(kind: NodeType) -> dict[str, str]:
    tables = {
        "RAY_OVERRIDE_RESOURCES": {name: json.loads(n.text) for name, n in kind.advertised.entries().items() if n},
        "RAY_OVERRIDE_LABELS": {name: label.text for name, label in kind.keys["labels"].entries().items()},
    }
    compact = {name: json.dumps(each, separators=(",", ":"), sort_keys=True) for name, each in tables.items() if each}
    return {"RAY_NODE_TYPE_NAME": kind.name, **compact}


def read_container(file: RayFile, kind: NodeType, problems: list[Diagnostic]) -> Container | None:
    shared, side = file["docker"], "head" if kind.group == HEAD else "worker"

    def get(key: str) -> Field:
        own = kind.keys["docker"][key]
        return own if own and side == "worker" else shared[key]

    name, image = shared["container_name"].text, get(f"{side}_image").text or shared["image"].text
    if not any((name, image, shared["head_image"].text, shared["worker_image"].text)):
        if _texts(shared["run_options"], get(f"{side}_run_options")):
            problems.append(no_effect("docker names no image to run.", at=("docker",)))
        return None
    if not (name and image) and not any(path[:1] == ("docker",) for path in shared.invalid):
        detail = "docker needs a container_name, and an image or both head_image and worker_image."
        problems.append(error("Missing key", detail, f"Add {'an image' if name else 'a name'}.", at=("docker",)))
    return Container(
        image=image,
        name=name,
        engine="podman" if shared["use_podman"].flag else "docker",
        run_options=tuple(_texts(shared["run_options"], get(f"{side}_run_options"))),
        always_pulls=get("pull_before_run").flag or not get("pull_before_run"),
        keeps_entrypoint=True,
        detects_gpus=not shared["disable_automatic_runtime_detection"].flag,
        sizes_shared_memory=not shared["disable_shm_size_detection"].flag,
    )
