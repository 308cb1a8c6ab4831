"""Saves on this machine a state document that could not be written to its store."""

import contextlib
import os
from pathlib import Path

import platformdirs

from muster.engine.state.model import ClusterState
from muster.engine.state.private_files import write_private
from muster.schemas.diagnostics import Diagnostic, listed, note


def rescue(state: ClusterState, content: bytes) -> Diagnostic:
    """Writes the document, and says where. The home may be on the full disk, so other folders are tried too."""
    own = platformdirs.user_state_path("muster") / "rescue"
    others = (os.environ.get("TMPDIR") or "/tmp", os.environ.get("XDG_RUNTIME_DIR") or "/dev/shm")
    with contextlib.suppress(OSError):
        own.mkdir(mode=0o700, parents=True, exist_ok=True)
    for folder in (own, *others):
        with contextlib.suppress(OSError):
            file = Path(folder, f"muster-{state.lineage}-{state.serial}-{os.urandom(4).hex()}.json").absolute()
            write_private(file, content, fsync=True)
            fix = f"Running the command again is enough. To keep what it recorded, first `muster state push {file}`."
            return note("State not stored", f"It is in {file}.", fix)
    detail = f"Nor could it be written in {listed((own, *others))}."
    return note("State not stored", detail, "Run the command again: it finds its machines by their lineage.")
