"""Mounting and copying buckets on a node."""

import os
import shlex
from collections.abc import Callable

from muster.engine.nodes.node import Node
from muster.engine.nodes.overwrites import Overwrites
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import Manifest
from muster.schemas.diagnostics import failure, listed
from muster.schemas.spec import ClusterSpec

_OPTIONS = {
    "MOUNT": ["--vfs-cache-mode", "minimal", "--vfs-write-back", "0s"],
    "MOUNT_CACHED": ["--vfs-cache-mode", "full", "--vfs-write-back", "1s"],
}


def set_buckets(
    node: Node, spec: ClusterSpec, place_of: Callable[[str], str], files: Manifest, overwrites: Overwrites
) -> None:
    """Mounts the buckets, and makes the copies that are new or whose local `source` has changed."""
    mounts, copies = [], []
    for bucket in spec.buckets:
        place = f"public-{bucket.store}" if bucket.is_public else place_of(bucket.name)
        where = [place, bucket.path, node.facts.absolute(bucket.target)]
        if bucket.mode == "COPY":
            uploaded = {path: files[path] for path in files if path.startswith(f"{bucket.store}://{bucket.name}/")}
            where += [fingerprint(bucket.target), fingerprint([bucket.store, bucket.path, uploaded])]
            changed = os.fsdecode(node.call("changed_in_copy", *where)).split("\n")[:-1]
            overwrites.move_aside(node, set(changed) - {node.facts.absolute(path) for path in files})
            copies.append(shlex.join(["copy_bucket", *where]))
        else:
            options = _OPTIONS[bucket.mode] + (["--read-only"] if bucket.read_only else [])
            mounts.append(shlex.join(["mount_bucket", *where, fingerprint(where[1:]), *options]))
    node.call("set_buckets", "\n".join(mounts), "\n".join(copies))


def await_uploads(node: Node) -> None:
    """Waits for a cached mount's uploads. Raises, naming the files, if some are still pending at the timeout."""
    if pending := node.call("unfinished_uploads", str(node.upload_timeout)).decode(errors="replace").splitlines():
        detail = f"Rank {node.rank} has not uploaded {listed(pending, most=20)}, so its machine is kept."
        raise failure("Uploads are pending", detail, "Try again later, or give them up with --abandon-uploads.")
