"""A workdir that each node clones. The credentials pass through its memory, and stay on no disk."""

import base64
import itertools
import os
import shlex
from collections.abc import Iterable
from pathlib import Path

from muster.engine.nodes.node import Node
from muster.schemas.spec import ClusterSpec


def fetch(node: Node, spec: ClusterSpec, commit: str | None) -> str:
    """Fetches the commit, or else what the spec's ref is now, and returns it. No file of the workdir changes."""
    assert spec.checkout
    token, key_path = os.environ.get("GIT_TOKEN", ""), os.environ.get("GIT_SSH_KEY_PATH")
    is_http = spec.checkout.url.startswith(("http://", "https://"))
    basic = base64.b64encode(f"x-access-token:{token}".encode()).decode() if token and is_http else ""
    key = Path(key_path).expanduser().read_text() if key_path and not is_http else ""
    node.hide(filter(None, (token, basic)))
    where = (node.facts.absolute(spec.script_folder), spec.checkout.url, commit or spec.checkout.ref or "")
    return node.call("fetch_commit", *where, basic, key).decode().strip()


def changed_files(node: Node, spec: ClusterSpec, commit: str, mounts: Iterable[str]) -> tuple[set[str], set[str]]:
    """Returns the files changed on the node that checking out the commit would replace, and those it would remove."""
    old, changed = _compare(node, spec, "HEAD")
    new, differing = _compare(node, spec, commit)
    folder = node.facts.absolute(spec.script_folder)
    mounted = tuple(f"{folder}/{mount}/" for mount in mounts)
    replaced = {path for path in differing - (old - changed) if not f"{path}/".startswith(mounted)}
    return replaced, (changed & old) - new - replaced


def unchanged_files(node: Node, spec: ClusterSpec) -> set[str]:
    """Returns the files that are as the last checkout left them."""
    tracked, changed = _compare(node, spec, "HEAD")
    return tracked - changed


def check_out(node: Node, spec: ClusterSpec, commit: str, spared: Iterable[str]) -> None:
    node.call("check_out", node.facts.absolute(spec.script_folder), commit, shlex.join(spared), *spec.inner_mounts)


def _compare(node: Node, spec: ClusterSpec, commit: str) -> tuple[set[str], set[str]]:
    """Returns, by absolute path, the commit's files, and the node's that differ from them or are in their way."""
    folder = node.facts.absolute(spec.script_folder)
    names = iter(os.fsdecode(node.call("compare_with_commit", folder, commit)).split("\0"))
    tracked, differing = ({f"{folder}/{name}" for name in itertools.takewhile(bool, names)} for _ in range(2))
    return tracked, differing
