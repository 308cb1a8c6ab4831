"""Pulumi's checkpoint in the store: flushing it, and restoring one that is damaged or disagrees with state.

Pulumi's writes are neither flushed nor conditional, so a power cut or a holder that has lost the lock can spoil the
checkpoint. After each run Pulumi also leaves a copy under a new name, which nothing overwrites.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from muster.schemas.diagnostics import failure
from muster.stacks.operation import CheckpointFolder, Record
from muster.stacks.pulumi.checkpoint import Checkpoint, decode_checkpoint

_CURRENT = ".pulumi/stacks/muster/cluster.json"
_HISTORY = ".pulumi/history/muster/cluster"
_LAYOUT, _LAYOUT_VERSION = ".pulumi/meta.yaml", b"version: 1\n"


def read(folder: CheckpointFolder) -> Checkpoint:
    return decode_checkpoint(folder.read(_CURRENT)) or Checkpoint()


def flush(folder: Path | None) -> None:
    """Puts a folder's checkpoint and its copies on disk, before state says that Pulumi has finished."""
    if not folder:
        return
    try:
        for path in [*folder.rglob("*"), folder]:
            _flush_one(path)
    except OSError as problem:
        detail = f"{problem.filename or folder}: {problem.strerror}."
        raise failure("Cannot use the state folder", detail, "Check the path, its rights and the disk.") from None


def restore(folder: CheckpointFolder, record: Record) -> bool:
    """Puts the newest checkpoint that agrees with state in place. True if that may differ from the cloud.

    If none agrees, the newest that can be read is used, and else Pulumi starts from nothing.
    """
    current = folder.read(_CURRENT)
    if not (folder.read(_LAYOUT) or b"").startswith(b"version: "):
        folder.write(_LAYOUT, _LAYOUT_VERSION)
    checkpoint = decode_checkpoint(current)
    if checkpoint and not _unrecorded(record, checkpoint):
        return current != next(_copies(folder), None)
    readable = {content: decoded for content in (current, *_copies(folder)) if (decoded := decode_checkpoint(content))}
    best = min(readable, key=lambda content: _unrecorded(record, readable[content]), default=None)
    if best != current:
        folder.write(_CURRENT, best)
    return True


def _unrecorded(record: Record, checkpoint: Checkpoint) -> int:
    """Counts the machines and resources that state has and the checkpoint lacks."""
    machines = checkpoint.lacks(record.cluster.machines)
    if record.in_progress:  # an unfinished apply may have deleted resources that state still lists
        return len(machines)
    # A bucket is recorded only by the run that makes it. A firewall may be several rules, named firewall/RULE.
    resources = {resource.name for resource in record.resources if resource.type != "bucket"}
    return len(machines) + len(resources - {name.partition("/")[0] for name in checkpoint.names})


def _copies(folder: CheckpointFolder) -> Iterator[bytes | None]:
    """Yields the checkpoint's copies, newest first."""
    for name in sorted(folder.children(_HISTORY), reverse=True):
        if name.endswith(".checkpoint.json"):
            yield folder.read(f"{_HISTORY}/{name}")


def _flush_one(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Pulumi's lock, or a draft
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
