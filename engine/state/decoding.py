"""Reads a state document, whichever release wrote it."""

import contextlib

from msgspec.structs import replace

from muster.engine.state import documents
from muster.engine.state.credentials import migrate_state
from muster.engine.state.machine_settings import with_settings_hidden
from muster.engine.state.model import FORMAT_VERSION, ClusterState
from muster.engine.state.validation import check_state
from muster.schemas.diagnostics import MusterError


def decode_state(content: bytes, file: str, fix: str) -> ClusterState:
    return migrate_state(decode_as_stored(content, file, fix))[0]


def credentials_held_by(content: bytes | None, file: str) -> list[str]:
    """Returns the values that a document which has not been written since its migration still holds."""
    return list(migrate_state(decode_as_stored(content, file, ""))[1].values()) if content else []


def setting_values_held_by(content: bytes | None) -> dict[str, str]:
    """Returns those of them that are in the machines' settings, by placeholder. A damaged document has none."""
    with contextlib.suppress(MusterError):
        return with_settings_hidden(decode_as_stored(content or b"", "", ""))[1]
    return {}


def decode_as_stored(content: bytes, file: str, fix: str) -> ClusterState:
    """The result may hold credentials."""
    state = documents.decode(
        content, ClusterState, newest=FORMAT_VERSION, file=file, what="state", fix=fix, check=check_state
    )
    return replace(state.with_stopped_job(), format_version=FORMAT_VERSION)
