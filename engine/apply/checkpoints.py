"""Pulumi's checkpoint in the store: flushing it, and restoring one that is damaged or disagrees with state.

Pulumi's writes are neither flushed nor conditional, so a power cut or a holder that has lost the lock can spoil the
checkpoint. After each run Pulumi also leaves a copy under a new name, which nothing overwrites.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from muster.engine.state.model import ClusterState
from muster.engine.state.store import key_of
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import failure
from muster.stacks.pulumi.checkpoint import Checkpoint, decode_checkpoint

FOLDER = "pulumi"
_CURRENT = f"{FOLDER}/.pulumi/stacks/muster/cluster.json"
_HISTORY = f"{FOLDER}/.pulumi/history/muster/cluster"
_LAYOUT, _LAYOUT_VERSION = f"{FOLDER}/.pulumi/meta.yaml", b"version: 1\n"


def read(transaction: Transaction) -> Checkpoint:
    return decode_checkpoint(_content(transaction, _CURRENT)) or Checkpoint()


def flush(transaction: Transaction) -> None:
    """Puts a folder's checkpoint and its copies on disk, before state says that Pulumi has finished."""
    blobs = transaction.store.blobs
    if blobs.bucket:
        return
    folder = Path(blobs.describe(key_of(transaction.name, FOLDER)))
    try:
        for path in [*folder.rglob("*"), folder]:
            _flush_one(path)
    except OSError as problem:
        detail = f"{problem.filename or folder}: {problem.strerror}."
        raise failure("Cannot use the state folder", detail, "Check the path, its rights and the disk.") from None


def restore(transaction: Transaction) -> bool:
    """Puts the newest checkpoint that agrees with state in place. True if that may differ from the cloud.

    If none agrees, the newest that can be read is used, and else Pulumi starts from nothing.
    """
    state, current = transaction.state, _content(transaction, _CURRENT)
    if not (_content(transaction, _LAYOUT) or b"").startswith(b"version: "):
        transaction.put(_LAYOUT, _LAYOUT_VERSION)
    checkpoint = decode_checkpoint(current)
    if checkpoint and not _unrecorded(state, checkpoint):
        return current != next(_copies(transaction), None)
    contents = (current, *_copies(transaction))
    readable = {content: decoded for content in contents if (decoded := decode_checkpoint(content))}
    best = min(readable, key=lambda content: _unrecorded(state, readable[content]), default=None)
    if best != current:
        transaction.put(_CURRENT, best)
    return True


def _unrecorded(state: ClusterState, checkpoint: Checkpoint) -> int:
    """Counts the machines and resources that state has and the checkpoint lacks."""
    machines = checkpoint.lacks(state.identity.machines)
    if state.in_progress:  # an unfinished apply may have deleted resources that state still lists
        return len(machines)
    # A bucket is recorded only by the run that makes it. A firewall may be several rules, named firewall/RULE.
    resources = {resource.name for resource in state.resources if resource.type != "bucket"}
    return len(machines) + len(resources - {name.partition("/")[0] for name in checkpoint.names})


def _copies(transaction: Transaction) -> Iterator[bytes | None]:
    """Newest first."""
    names = transaction.store.blobs.children(key_of(transaction.name, _HISTORY))
    for name in sorted((name for name in names if name.endswith(".checkpoint.json")), reverse=True):
        yield _content(transaction, f"{_HISTORY}/{name}")


def _content(transaction: Transaction, item: str) -> bytes | None:
    return transaction.store.blobs.read(key_of(transaction.name, item))


def _flush_one(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Pulumi's lock, or a draft
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
