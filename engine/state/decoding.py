"""Reads a state document, whichever release wrote it."""

import contextlib
from typing import Any

import msgspec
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
    """Decodes a document of any format. The result may hold credentials."""
    fields = documents.decode(content, dict[str, Any], newest=FORMAT_VERSION, file=file, what="state", fix=fix)
    with documents.explained(file=file, what="state", fix=fix):
        if fields["format_version"] == 1:
            drop_drift(fields)
        state = msgspec.convert(fields, ClusterState)
        check_state(state)
    if (job := state.job) and job.status == "lost" and job.interrupted and job.failed_rank is None:
        state = replace(state, job=replace(job, status="stopped"))  # which release 0.1.0 had no word for
    return replace(state, format_version=FORMAT_VERSION)


def drop_drift(fields: dict[str, Any]) -> None:
    """Removes from a document or a cluster's plan of format 1 the drift that some earlier survey had found."""
    fields.pop("deviations", None)
    for machine in msgspec.convert(fields.get("machines", []), list[Any]):
        for host in msgspec.convert(machine, _Hosts).hosts:
            if isinstance(host, dict):
                host.pop("edited", None)
                host.pop("unmounted", None)


class _Hosts(msgspec.Struct):
    hosts: list[Any]
