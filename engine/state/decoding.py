"""Reads a state document, whichever release wrote it."""

from muster.engine.state import documents
from muster.engine.state.credentials import migrate_state
from muster.engine.state.model import FORMAT_VERSION, ClusterState
from muster.engine.state.soundness import check_state


def decode_state(content: bytes, file: str, fix: str) -> ClusterState:
    return migrate_state(decode_as_stored(content, file, fix))[0]


def credentials_held_by(content: bytes | None, file: str) -> list[str]:
    """Returns the values that a document which has not been written since its migration still holds."""
    return list(migrate_state(decode_as_stored(content, file, ""))[1].values()) if content else []


def decode_as_stored(content: bytes, file: str, fix: str) -> ClusterState:
    """The result may hold credentials."""
    return documents.decode(
        content, ClusterState, newest=FORMAT_VERSION, file=file, what="state", fix=fix, check=check_state
    ).with_stopped_job()
