"""Reads a state document, whichever release wrote it."""

from muster.engine.state import documents
from muster.engine.state.model import FORMAT_VERSION, ClusterState
from muster.engine.state.soundness import check_state


def decode_state(content: bytes, file: str, fix: str) -> ClusterState:
    return documents.decode(
        content, ClusterState, newest=FORMAT_VERSION, file=file, what="state", fix=fix, check=check_state
    ).with_stopped_job()
