"""What stands in place of a cluster's document in a store that the cluster has left, or is on its way to."""

from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from muster.engine.state import documents
from muster.engine.state.decoding import decode_state
from muster.engine.state.model import ClusterState
from muster.schemas.diagnostics import MusterError, error

MARKER_VERSION = 2


class MovedMarker(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    format_version: int
    direction: Literal["left", "arriving"]
    other_store: str
    lineage: str
    move: str  # an id that both ends of one move share
    state: ClusterState | None = None  # while arriving
    first_entry: int = 0  # of the history that comes with it


def moved_marker_in(content: bytes | None) -> MovedMarker | None:
    try:
        fields = msgspec.json.decode(content or b"", type=dict[str, Any])
        state = fields.pop("state", None)
        marker = msgspec.convert(fields, MovedMarker)
        return replace(marker, state=decode_state(documents.encode(state), "", "")) if state else marker
    except (msgspec.DecodeError, UnicodeError, RecursionError, MusterError):
        return None


class StateMoved(MusterError):
    def __init__(self, name: str, here: str, file: str, forwarding: MovedMarker) -> None:
        self.forwarding, other = forwarding, forwarding.other_store
        if forwarding.direction == "left":
            fix = f"Pass --state {other}. To use the name for a new cluster in this store, delete {file}."
            super().__init__(error("Cluster has moved", f"{name} is now in {other}.", fix))
        else:
            fix = f"If no move is running, finish it: `muster state push {name} --state {other} --to {here}`."
            super().__init__(error("Cluster is being moved", f"{name} has not fully arrived from {other}.", fix))
