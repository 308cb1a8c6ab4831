"""Clones a workdir that is a git repository on each host."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from muster.engine.changes import StepChange
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState
from muster.engine.steps.planning import Planning, ranks_of
from muster.engine.steps.step import Step
from muster.schemas.spec import ClusterSpec

if TYPE_CHECKING:
    from muster.engine.steps.applying import Applying, HostApply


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
        from muster.engine.nodes import checkout

        node, spec, transaction = host.node, host.spec, host.applying.transaction
        key, overwrites = fingerprint(spec.checkout), host.applying.transfer.overwrites
        with host.progress("sync"):
            with host.applying.lock:
                if not (pinned := transaction.state.commits.get(key)):
                    commits = {key: checkout.fetch(node, spec, None)}
                    transaction.save(replace(transaction.state, commits=commits))
            commit = checkout.fetch(node, spec, pinned) if pinned else transaction.state.commits[key]
            replaced, kept = checkout.changed_files(node, spec, commit, spec.inner_mounts)
            overwrites.move_aside(node, replaced)
            checkout.check_out(node, spec, commit, kept)
            overwrites.record(node, kept=kept)
            host.record = replace(host.record, checkout=checkout_fingerprint(spec))
