"""What no infrastructure tool sees: files, mounts, readiness and idleness, on one host."""

import os
import shlex
from dataclasses import dataclass

from muster.engine.files.file_tree import in_bucket
from muster.engine.nodes import readiness, sync_records
from muster.engine.nodes.node import Node
from muster.engine.state.model import ClusterState, Manifest
from muster.schemas.spec import ReadyCheck


@dataclass(frozen=True)
class HostView:
    edited: dict[str, str]  # each synced path that differs, and how
    unmounted: tuple[str, ...]
    failing: tuple[ReadyCheck, str] | None  # the first check that fails, and what it said
    idle_seconds: int
    has_rebooted: bool  # since its service started
    has_lost_container: bool


def look_at(node: Node, state: ClusterState) -> HostView:
    host, spec = node.member.host, state.spec
    mounts = {node.facts.absolute(b.target): b.target for b in spec.buckets if b.mode != "COPY" and host.buckets}
    lost = _split(node.call("lost_mounts", *mounts)) if mounts else []
    failing = ((check, said) for check in spec.ready if (said := readiness.why_failing(node, check)) is not None)
    return HostView(
        _edited(node, state.manifests.get(host.files or "", {})),
        tuple(mounts[target] for target in lost),
        next(failing, None),
        0 if spec.is_service else int(node.call("idle_seconds", "jobs_and_ssh")),  # only Ray knows what Ray runs
        bool(host.start and host.start.status == "succeeded" and node.call("if_before_this_boot", host.start.id)),
        bool(host.container and node.call("if_container_gone")),
    )


def _edited(node: Node, manifest: Manifest) -> dict[str, str]:
    paths = {node.facts.absolute(path): path for path in manifest if not in_bucket(path)}
    if not paths:
        return {}
    links = [at for at, path in paths.items() if manifest[path].startswith("link")]
    arrays = f"files=({shlex.join(paths.keys() - {*links})})\nlinks=({shlex.join(links)})\n"
    found = {}
    for line in _split(node.call("sign_files", stdin=[os.fsencode(arrays)])):
        kind, digest, at = line.split(maxsplit=2)
        found[at] = f"{kind}:{digest[:32]}"
    differing = [at for at, path in paths.items() if found.get(at) != manifest[path]]
    if differing and (sent := sync_records.read_from(node)):  # a file that is now withheld may still be in the manifest
        differing = [at for at in differing if sent.get(at) == manifest[paths[at]]]
    listing = os.fsencode("".join(f"{at}\0" for at in differing))
    excused = set(_split(node.call("changed_by_steps", stdin=[listing]))) if differing else set()
    return {paths[at]: "edited" if at in found else "gone" for at in differing if at not in excused}


def _split(output: bytes) -> list[str]:
    return [os.fsdecode(item) for item in output.split(b"\0")[:-1]]
