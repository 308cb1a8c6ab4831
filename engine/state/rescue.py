"""Keeps on this machine a document that could not reach its store."""

import contextlib
import os
import tempfile
from pathlib import Path

import platformdirs

from muster.engine.state.model import ClusterState
from muster.schemas.diagnostics import Diagnostic, listed, note


def rescue(state: ClusterState, content: bytes) -> Diagnostic:
    """The home may be on the very disk that is full, so other folders are tried after it."""
    own = platformdirs.user_state_path("muster") / "rescue"
    others = (os.environ.get("TMPDIR") or "/tmp", os.environ.get("XDG_RUNTIME_DIR") or "/dev/shm")
    with contextlib.suppress(OSError):
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in (own, *others):
        with contextlib.suppress(OSError):
            file = _written(folder, f"muster-{state.lineage}-{state.serial}-", content)
            fix = f"Running the command again is enough. To keep what it had learnt, first `muster state push {file}`."
            return note("State not stored", f"It is in {file}.", fix)
    detail = f"Nor could it be written in {listed((own, *others))}."
    return note("State not stored", detail, "Run the command again: it finds its machines by their lineage.")


def _written(folder: Path | str, prefix: str, content: bytes) -> Path:
    descriptor, name = tempfile.mkstemp(".json", prefix, folder)
    try:
        with os.fdopen(descriptor, "wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(descriptor)
    except OSError:
        Path(name).unlink()
        raise
    return Path(name)
