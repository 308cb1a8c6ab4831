"""Mounts and copies buckets on the hosts."""

from collections.abc import Iterator

from msgspec.structs import replace

from muster.engine.changes import StepChange
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import Manifest
from muster.engine.steps.planning import Planning, ranks_of
from muster.engine.steps.step import Finding, HostApply, HostCheck, Step
from muster.schemas.diagnostics import listed, warning
from muster.schemas.spec import ClusterSpec
from muster.stacks.provider import HasBuckets

_OPTIONS = {
    "MOUNT": ["--vfs-cache-mode", "minimal", "--vfs-write-back", "0s"],
    "MOUNT_CACHED": ["--vfs-cache-mode", "full", "--vfs-write-back", "1s"],
}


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
        from muster.engine.agent import buckets

        with host.progress(self.name):
            wanted = buckets_fingerprint(host.spec, host.applying.transaction.state.applied_files)
            if host.record.buckets == wanted:  # so what was copied stays as it is
                host.node.call(buckets.restore)
            else:
                _set_buckets(host)
            host.record = replace(host.record, buckets=wanted)
        self.prepare(host)

    def prepare(self, host: HostApply) -> None:
        """Reports the files that had been edited inside the container, and that a sync or a copy has just replaced."""
        if not (host.node.member.host.container and ("sync" in host.changes or self.name in host.changes)):
            return
        from muster.engine.agent import container_files

        rank = host.node.rank
        for place, copy in host.node.call(container_files.take_kept_edits):
            detail = f"{place} had been changed inside the container of rank {rank}. A copy is on its host, at {copy}."
            host.applying.report(warning("An edited file was replaced", detail, "Fetch it with `muster cp`."))

    def check(self, host: HostCheck) -> Finding | None:
        from muster.engine.agent import buckets

        node, wanted = host.node, host.state.spec.buckets if host.record.buckets else ()
        targets = {node.facts.absolute(bucket.target): bucket.target for bucket in wanted if bucket.is_mounted}
        if not (targets and (lost := tuple(targets[at] for at in node.call(buckets.lost, list(targets))))):
            return None
        return Finding("mount_lost", f"a bucket at {listed(lost)}", f"nothing mounted{host.on_rank}", lost)


def _set_buckets(host: HostApply) -> None:
    """Mounts the buckets, and makes the copies that are new or whose local `source` has changed."""
    from muster.engine.agent import bucket_copies, bucket_uploads, buckets, containers
    from muster.engine.agent.messages import request

    node, state, cloud = host.node, host.applying.transaction.state, host.applying.cluster.provisioner
    files, mounts, copies, uploads = state.applied_files, [], [], []
    for bucket in host.spec.buckets:
        place = f"public-{bucket.store}"
        if not bucket.is_public:
            assert isinstance(cloud, HasBuckets)
            place = cloud.bucket_place(state.identity, bucket.name)
        target = node.facts.absolute(bucket.target)
        if bucket.mode == "UPLOAD":
            uploads.append(bucket_uploads.Upload(place, bucket.target, bucket.path))
        elif bucket.mode == "COPY":
            uploaded = {path: files[path] for path in files if path.startswith(f"{bucket.store}://{bucket.name}/")}
            inputs = fingerprint([bucket.store, bucket.path, uploaded])
            copies.append(bucket_copies.Copy(place, bucket.path, target, fingerprint(bucket.target), inputs))
            changed = node.call(bucket_copies.edits_at_risk, copies[-1])
            host.applying.transfer.overwrites.move_aside(node, set(changed) - set(map(node.facts.absolute, files)))
        else:
            options = _OPTIONS[bucket.mode] + (["--read-only"] if bucket.read_only else [])
            mounts.append(buckets.Mount(place, bucket.path, target, fingerprint([bucket.path, target]), options))
    node.defer(request(bucket_uploads.arrange, uploads))
    node.call_in_turn([request(buckets.arrange, mounts, copies), request(containers.refresh)])
