"""Clones a workdir that is a git repository on each host. The credentials for that stay on no disk."""

from __future__ import annotations

import base64
import itertools
import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from muster.engine.changes import StepChange
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState
from muster.engine.steps.planning import Planning, ranks_of
from muster.engine.steps.step import Applying, HostApply, Step
from muster.schemas.spec import ClusterSpec

if TYPE_CHECKING:
    from muster.engine.nodes.node import Node


def checkout_fingerprint(spec: ClusterSpec) -> str:
    """Hashes the repository and the mounts inside it, since one that goes uncovers what the repository has there."""
    return fingerprint([spec.checkout, spec.inner_mounts])


class Checkout(Step):
    name = "checkout"

    def plan(self, planning: Planning) -> Iterator[StepChange]:
        spec, forced = planning.spec, "sync" in planning.rerun
        if not spec.checkout:
            return
        wanted = checkout_fingerprint(spec)
        if not (pending := [member for member in planning.members if forced or member.host.checkout != wanted]):
            return
        old = planning.state.spec.checkout if planning.state and any(m.host.checkout for m in pending) else None
        before, after = msgspec.to_builtins(old), msgspec.to_builtins(spec.checkout)
        reason = "asked for with --rerun" if forced else "it changed" if old else "not yet on the node"
        address = planning.address(self.name)
        yield StepChange(address, self.name, "sync", reason, before, after, ranks_of(pending), forced=forced)

    def with_intent(self, state: ClusterState, applying: Applying) -> ClusterState:
        return replace(state, commits={}) if applying.plan.resends_files else state

    def apply(self, change: StepChange, host: HostApply) -> None:
        """Checks out the commit. A branch moves, so the first host's is pinned for the others, and for later ones."""
        node, spec, transaction = host.node, host.spec, host.applying.transaction
        key, overwrites = fingerprint(spec.checkout), host.applying.transfer.overwrites
        with host.progress("sync"):
            with host.applying.lock:
                if not (pinned := transaction.state.commits.get(key)):
                    commit = fetch(node, spec, None)
                    transaction.save(replace(transaction.state, commits={key: commit}))
            commit = fetch(node, spec, pinned) if pinned else transaction.state.commits[key]
            replaced, kept = changed_files(node, spec, commit, spec.inner_mounts)
            overwrites.move_aside(node, replaced)
            folder = node.facts.absolute(spec.script_folder)
            node.call_bash("check_out", folder, commit, shlex.join(kept), *spec.inner_mounts)
            overwrites.record(node, kept=kept)
            host.record = replace(host.record, checkout=checkout_fingerprint(spec))


def fetch(node: Node, spec: ClusterSpec, commit: str | None) -> str:
    """Fetches the commit, or else what the spec's ref is now, and returns it. No file of the workdir changes."""
    assert spec.checkout
    token, key_path = os.environ.get("GIT_TOKEN", ""), os.environ.get("GIT_SSH_KEY_PATH")
    is_http = spec.checkout.url.startswith(("http://", "https://"))
    basic = base64.b64encode(f"x-access-token:{token}".encode()).decode() if token and is_http else ""
    key = Path(key_path).expanduser().read_text() if key_path and not is_http else ""
    node.hide(filter(None, (token, basic)))
    where = (node.facts.absolute(spec.script_folder), spec.checkout.url, commit or spec.checkout.ref or "")
    return node.call_bash("fetch_commit", *where, basic, key).decode().strip()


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


def _compare(node: Node, spec: ClusterSpec, commit: str) -> tuple[set[str], set[str]]:
    """Returns, by absolute path, the commit's files, and the node's that differ from them or are in their way."""
    folder = node.facts.absolute(spec.script_folder)
    names = iter(os.fsdecode(node.call_bash("compare_with_commit", folder, commit)).split("\0"))
    tracked, differing = ({f"{folder}/{name}" for name in itertools.takewhile(bool, names)} for _ in range(2))
    return tracked, differing
