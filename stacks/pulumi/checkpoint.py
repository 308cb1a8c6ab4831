"""Reads and flushes Pulumi's checkpoint, and restores one that is damaged or disagrees with state.

Pulumi's writes are neither flushed nor conditional, so a power cut or a holder that has lost the lock can spoil the
checkpoint. After each run Pulumi also leaves a copy under a new name, which nothing overwrites.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from muster.schemas.diagnostics import failure
from muster.stacks.operation import CheckpointFolder, Record

_CURRENT = ".pulumi/stacks/muster/cluster.json"
_HISTORY = ".pulumi/history/muster/cluster"
_LOCKS = ".pulumi/locks/organization/muster/cluster"
_LAYOUT, _LAYOUT_VERSION = ".pulumi/meta.yaml", b"version: 1\n"


class RecordedResource(Struct, frozen=True, rename="camel"):
    urn: str
    id: str = ""
    init_errors: tuple[str, ...] = ()  # its last step failed, and its outputs may be what was wanted, not what is
    created: str = ""
    modified: str = ""
    dependencies: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.urn.rpartition("::")[2]


class _PendingOperation(Struct, frozen=True):
    resource: RecordedResource


class _SecretsState(Struct, frozen=True):
    salt: str = ""


class _SecretsProvider(Struct, frozen=True):
    state: _SecretsState | None = None


class Checkpoint(Struct, frozen=True):
    resources: tuple[RecordedResource, ...] = ()
    pending_operations: tuple[_PendingOperation, ...] = ()
    secrets_providers: _SecretsProvider | None = None

    def lacks(self, machine_ids: Iterable[str]) -> set[str]:
        """Returns the ids that are not recorded."""
        recorded = {_place_and_name(known) for known in self.ids}
        return {machine_id for machine_id in machine_ids if _place_and_name(machine_id) not in recorded}

    @property
    def salt(self) -> str:
        """What Pulumi stretches the passphrase with. Empty before the stack's first run."""
        state = self.secrets_providers.state if self.secrets_providers else None
        return state.salt if state else ""

    @property
    def ids(self) -> set[str]:
        return {resource.id for resource in self.resources if resource.id}

    @property
    def names(self) -> set[str]:
        return {resource.name for resource in self.resources if resource.id}

    @property
    def unfinished(self) -> set[str]:
        """The URNs of the recorded resources whose last step failed or was cut off."""
        pending = {operation.resource.urn for operation in self.pending_operations}
        return {resource.urn for resource in self.resources if resource.init_errors or resource.urn in pending}

    @property
    def half_made(self) -> list[RecordedResource]:
        """The resources whose creation failed after they got an id, and that nothing uses."""
        used = {urn for resource in self.resources for urn in resource.dependencies}
        failed = (resource for resource in self.resources if resource.init_errors)
        return [resource for resource in failed if resource.created == resource.modified and resource.urn not in used]


class _Stack(Struct):
    stack: str
    latest: Checkpoint | None = None


class _File(Struct):
    checkpoint: _Stack


def _place_and_name(machine_id: str) -> tuple[str, ...]:
    """Returns the end of an id that is a path. A plugin and a listing may spell its project differently."""
    return tuple(machine_id.split("/")[-3:])


def decode_checkpoint(content: bytes | None) -> Checkpoint | None:
    """Reads a checkpoint's file. None if it is missing or damaged."""
    try:
        return msgspec.json.decode(content or b"", type=_File).checkpoint.latest or Checkpoint()
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def read_checkpoint(folder: CheckpointFolder) -> Checkpoint:
    return decode_checkpoint(folder.read(_CURRENT)) or Checkpoint()


def flush_checkpoint(folder: Path | None) -> None:
    """Puts a folder's checkpoint and its copies on disk, before state says that Pulumi has finished."""
    if not folder:
        return
    try:
        for path in [*folder.rglob("*"), folder]:
            _flush_one(path)
    except OSError as problem:
        detail = f"{problem.filename or folder}: {problem.strerror}."
        raise failure("Cannot use the state folder", detail, "Check the path, its rights and the disk.") from None


def drop_stale_locks(folder: CheckpointFolder) -> None:
    """Removes Pulumi's own locks, which the holder of the cluster's lock knows to be stale.

    `pulumi cancel` needs a stack, and a Pulumi that is killed as it makes one leaves only the lock.
    """
    for name in folder.children(_LOCKS):
        folder.write(f"{_LOCKS}/{name}", None)


def restore_checkpoint(folder: CheckpointFolder, record: Record) -> bool:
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
