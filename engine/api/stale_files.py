"""Tells, while a command runs on the nodes, that their files are behind the local ones."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

from muster.engine.events import Report
from muster.engine.plan import local_files
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store
from muster.schemas.diagnostics import Diagnostic, MusterError, has_errors, listed, note
from muster.schemas.loader import claimed_name

_LONGEST_WAIT = 0.5  # seconds after the command, for a tree that is slow to scan


@contextlib.contextmanager
def noting_stale_files(
    store: Store, state: ClusterState, ranks: Sequence[int] | None, report: Report
) -> Iterator[None]:
    """Compares the files beside the block, and reports from another thread. What is late or fails is not reported."""
    has_ended = threading.Event()

    def compare() -> None:
        with contextlib.suppress(MusterError, OSError):
            if (found := _note(store, state, ranks)) and not has_ended.is_set():
                report(found)

    comparing = threading.Thread(target=compare, daemon=True)
    comparing.start()
    try:
        yield
        comparing.join(_LONGEST_WAIT)
    finally:
        has_ended.set()


def _note(store: Store, state: ClusterState, ranks: Sequence[int] | None) -> Diagnostic | None:
    if not (state.spec.mounts and (spec_path := local_files.spec_path_here(state, store))):
        return None
    tree = local_files.scan_as_applied(state, spec_path)
    files = local_files.counted_files(state, tree)
    held = {member.host.files for member in state.members if ranks is None or member.rank in ranks}
    behind = held - {fingerprint(files)}
    if not behind or has_errors(tree.diagnostics) or claimed_name(spec_path) != state.origin.claimed:
        return None
    old = state.manifests.get(max(key or "" for key in behind))
    if old is None:
        detail = f"The last sync to {state.name} did not finish."
    else:
        paths = sorted(path for path in old.keys() | files.keys() if old.get(path) != files.get(path))
        names = listed((path.removeprefix(f"{state.spec.script_folder}/") for path in paths), most=3)
        detail = f"{names} changed since the last sync."
    when = " once its detached job has ended" if state.spec.detach and state.job and state.job.live else ""
    return note("The node's files are behind", detail, f"`muster sync {state.name}` sends them{when}.")
