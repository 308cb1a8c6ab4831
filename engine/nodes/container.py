"""A node's container: what the agent needs to know to make it."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from muster.engine.events import Report
from muster.engine.nodes.inspection import shell_arrays
from muster.engine.nodes.node import Node
from muster.schemas.diagnostics import warning
from muster.schemas.placeholders import with_values
from muster.schemas.spec import ClusterSpec

_LOGIN = ("SKYPILOT_DOCKER_SERVER", "SKYPILOT_DOCKER_USERNAME", "SKYPILOT_DOCKER_PASSWORD")
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")


def set_container(node: Node, spec: ClusterSpec, targets: Sequence[str], secrets: Mapping[str, str]) -> None:
    """Makes the group's container anew, with the mounts' targets bound in it, or removes the one that it had."""
    container = spec.group(node.member.machine.group).container
    if not container:
        node.call("remove_container")
        return
    server, username, password = ((spec.envs | dict(secrets)).get(name, "") for name in _LOGIN)
    node.hide(filter(None, [password]))
    server = re.sub(r"^https?://|/(v[12]/?)?$", "", server)
    accelerators = node.member.machine.shape.accelerators
    is_tpu = any(name.lower().startswith("tpu") for name in accelerators)
    words = {
        "image": _on_server(container.image, server),
        "name": container.name or re.sub(r"[^\w.-]+", "-", node.folder.lstrip(".")),
        "run_options": with_values(" ".join(container.run_options), secrets.values()),
    }
    flags = {
        "always_pulls": container.always_pulls,
        "keeps_entrypoint": container.keeps_entrypoint,
        "detects_gpus": container.detects_gpus,
        "needs_gpus": bool(accelerators) and not is_tpu,
        "needs_devices": is_tpu,
        "sizes_shared_memory": container.sizes_shared_memory,
    }
    # Neither the home nor the root can be bound: that would hide the image's own.
    wanted = {*_named_targets(spec, targets), spec.script_folder} - {"~", "/"}
    optional = set(_top_of_home(spec))
    inside = tuple(f"{target}/" for target in wanted | optional)
    outermost = {target for target in wanted | optional if not target.startswith(inside)}
    mounted = [bucket.target for bucket in spec.buckets if bucket.mode != "COPY"]
    words |= {name: "1" if flag else "" for name, flag in flags.items()}
    settings = "".join(f"{name}={shlex.quote(word)}\n" for name, word in words.items()) + shell_arrays(
        engines=[container.engine] if container.engine else ["docker", "podman"],
        targets=sorted(outermost & wanted),
        if_present=sorted(outermost - wanted),
        remounted=sorted(t for t in outermost if any(f"{bucket}/".startswith(f"{t}/") for bucket in mounted)),
    )
    node.call("set_container", settings, server.partition("/")[0] or _DOCKER_HUB[0], username, password)


def report_replaced_edits(node: Node, report: Report) -> None:
    """Says which single files had been edited inside the container, and were replaced by a sync or a bucket's copy."""
    if not node.member.host.container:
        return
    words = node.call("take_kept_edits").decode(errors="replace").split("\0")
    for place, copy in zip(words[::2], words[1::2], strict=False):
        detail = f"{place} had been changed inside the container of rank {node.rank}. A copy is on its host, at {copy}."
        report(warning("An edited file was replaced", detail, "Fetch it with `muster cp`."))


def peer_key_options(node: Node, spec: ClusterSpec) -> str:
    """Returns the options for the peers' key in authorized_keys, so that ssh between containers ends in one."""
    if not spec.group(node.member.machine.group).container:
        return ""
    return f"""command="bash -c 'node=~/{node.folder}; . ~/{node.folder}/agent.sh; serve_peer'" """


def _on_server(image: str, server: str) -> str:
    """Adds the registry to an image's name, which SkyPilot's files may leave out."""
    names_its_registry = re.match(r"([^/]*[.:][^/]*|localhost)/", image)
    return image if names_its_registry or not server or server in _DOCKER_HUB else f"{server}/{image}"


def _named_targets(spec: ClusterSpec, targets: Sequence[str]) -> set[str]:
    """Returns the targets to bind. A file that goes into a folder is named itself, so as not to hide the rest."""
    files = [mount for mount in spec.mounts if mount.takes_name and Path(mount.source).expanduser().is_file()]
    only_hold_files = {mount.target for mount in files} - {mount.target for mount in spec.mounts if mount not in files}
    return set(targets) - only_hold_files | {f"{mount.target.rstrip('/')}/{Path(mount.source).name}" for mount in files}


def _top_of_home(spec: ClusterSpec) -> Iterator[str]:
    for mount in spec.mounts:
        if mount.target == "~" and (source := Path(mount.source).expanduser()).is_dir():
            yield from (f"~/{path.name}" for path in source.iterdir() if path.name != ".muster")
