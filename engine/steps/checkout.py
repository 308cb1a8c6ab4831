"""Clones a workdir that is a git repository on each host. The credentials for that stay on no disk."""

from __future__ import annotations

import base64
import os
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
    return fingerprint([spec.checkout, spec.inner_mounts + spec.inner_volumes])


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
        from muster.engine.agent import checkout

        node, spec, transaction = host.node, host.spec, host.applying.transaction
        key, overwrites = fingerprint(spec.checkout), host.applying.transfer.overwrites
        if transaction.state.shares_home and node.rank:  # the head has done it
            host.record = replace(host.record, checkout=checkout_fingerprint(spec))
            return
        with host.progress("sync"):
            with host.applying.lock:
                if not (pinned := transaction.state.commits.get(key)):
                    commit = fetch(node, spec, None)
                    transaction.save(replace(transaction.state, commits={key: commit}))
            commit = fetch(node, spec, pinned) if pinned else transaction.state.commits[key]
            replaced, kept = changed_files(node, spec, commit, spec.inner_mounts)
            overwrites.move_aside(node, replaced)
            folder = node.facts.absolute(spec.script_folder)
            spared = sorted(path.removeprefix(f"{folder}/") for path in kept)
            node.call(checkout.check_out, folder, commit, spared, list(spec.inner_mounts), spec.inner_volumes)
            overwrites.record(node, kept=kept)
            host.record = replace(host.record, checkout=checkout_fingerprint(spec))

    def order(self, host: HostApply) -> tuple[()]:
        if change := host.changes.get(self.name):
            self.apply(change, host)
        return ()


def fetch(node: Node, spec: ClusterSpec, commit: str | None) -> str:
    """Fetches the commit, or else what the spec's ref is now, and returns it. No file of the workdir changes."""
    from muster.engine.agent import checkout

    assert spec.checkout
    token, key_path = os.environ.get("GIT_TOKEN", ""), os.environ.get("GIT_SSH_KEY_PATH")
    is_http = spec.checkout.url.startswith(("http://", "https://"))
    basic = base64.b64encode(f"x-access-token:{token}".encode()).decode() if token and is_http else ""
    key = Path(key_path).expanduser().read_text() if key_path and not is_http else ""
    node.hide(filter(None, (token, basic)))
    where = (node.facts.absolute(spec.script_folder), spec.checkout.url, commit or spec.checkout.ref or "")
    return node.call(checkout.fetch, *where, basic, key)


def changed_files(node: Node, spec: ClusterSpec, commit: str, mounts: Iterable[str]) -> tuple[set[str], set[str]]:
    """Returns the files changed on the node that checking out the commit would replace, and those it would remove."""
    (old, changed), (new, differing) = _compare(node, spec, "HEAD", commit)
    folder = node.facts.absolute(spec.script_folder)
    mounted = tuple(f"{folder}/{mount}/" for mount in (*mounts, *spec.inner_volumes))
    replaced = {path for path in differing - (old - changed) if not f"{path}/".startswith(mounted)}
    return replaced, (changed & old) - new - replaced


def unchanged_files(node: Node, spec: ClusterSpec) -> set[str]:
    """Returns the files that are as the last checkout left them."""
    [(tracked, changed)] = _compare(node, spec, "HEAD")
    return tracked - changed


def _compare(node: Node, spec: ClusterSpec, *commits: str) -> list[tuple[set[str], set[str]]]:
    """Returns, by absolute path, each commit's files, and the node's that differ from them or are in their way."""
    from muster.engine.agent import checkout
    from muster.engine.agent.messages import request

    folder = node.facts.absolute(spec.script_folder)
    found = node.call_in_turn([request(checkout.compare, folder, commit) for commit in commits])
    return [({f"{folder}/{n}" for n in each.tracked}, {f"{folder}/{n}" for n in each.differing}) for each in found]
