"""Mounts and copies buckets on the hosts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from muster.engine.changes import StepChange
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState, Manifest
from muster.engine.steps.planning import Planning, ranks_of
from muster.engine.steps.step import Finding, Step, on_rank
from muster.schemas.diagnostics import listed
from muster.schemas.spec import ClusterSpec
from muster.stacks.provider import HasBuckets

if TYPE_CHECKING:
    from muster.engine.nodes.node import Node
    from muster.engine.steps.applying import HostApply


def buckets_fingerprint(spec: ClusterSpec, files: Manifest) -> str | None:
    """Hashes the buckets. A copy is made again when what muster uploads to its bucket changes."""
    copied = tuple(f"{bucket.store}://{bucket.name}/" for bucket in spec.buckets if bucket.mode == "COPY")
    mounts = [replace(bucket, managed=False, persistent=True) for bucket in spec.buckets]
    return fingerprint([mounts, {path: files[path] for path in files if path.startswith(copied)}]) if mounts else None


class Mount(Step):
    name = "mount"
    repeats_after_boot = True

    def plan(self, planning: Planning) -> Iterator[StepChange]:
        wanted, drift = buckets_fingerprint(planning.spec, planning.files), planning.drift
        pending = [m for m in planning.members if m.host.buckets != wanted or drift.paths_on(m, "mount_lost")]
        if not pending:
            return
        if all(member.host.buckets == wanted for member in pending):
            reason = "a mount was lost"
        else:
            reason = "the buckets changed" if any(member.host.buckets for member in pending) else "not yet on the node"
        after = {bucket.target: f"{bucket.mode} {bucket.store}://{bucket.path}" for bucket in planning.spec.buckets}
        yield StepChange(planning.address(self.name), self.name, "mount", reason, None, after, ranks_of(pending))

    def apply(self, change: StepChange, host: HostApply) -> None:
        from muster.engine.nodes import buckets

        applying, state = host.applying, host.applying.transaction.state

        def place_of(bucket: str) -> str:
            assert isinstance(applying.cluster.provisioner, HasBuckets)
            return applying.cluster.provisioner.bucket_place(state.identity, bucket)

        with host.progress(self.name):
            wanted = buckets_fingerprint(host.spec, state.applied_files)
            if host.record.buckets == wanted:  # so what was copied stays as it is
                host.node.call("restore_buckets")
            else:
                buckets.set_buckets(host.node, host.spec, place_of, state.applied_files, applying.transfer.overwrites)
            host.record = replace(host.record, buckets=wanted)

    def check(self, node: Node, state: ClusterState) -> Finding | None:
        mounted = (bucket for bucket in state.spec.buckets if bucket.mode != "COPY" and node.member.host.buckets)
        targets = {node.facts.absolute(bucket.target): bucket.target for bucket in mounted}
        if not (targets and (lost := tuple(targets[at] for at in node.call_for_list("lost_mounts", *targets)))):
            return None
        return Finding("mount_lost", f"a bucket at {listed(lost)}", f"nothing mounted{on_rank(node)}", lost)
