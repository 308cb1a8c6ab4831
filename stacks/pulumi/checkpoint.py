"""What muster reads from Pulumi's checkpoint."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct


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


class Checkpoint(Struct, frozen=True):
    resources: tuple[RecordedResource, ...] = ()
    pending_operations: tuple[_PendingOperation, ...] = ()

    def lacks(self, machine_ids: Iterable[str]) -> set[str]:
        """Returns the ids that are not recorded."""
        recorded = {_place_and_name(known) for known in self.ids}
        return {machine_id for machine_id in machine_ids if _place_and_name(machine_id) not in recorded}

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
