"""Keeps a file that was once synced, and is now withheld, from making a script run again.

Such a file stays in the manifest with the hash that it had, until other edits repeat the scripts anyway. It is
never sent again, and the next sync takes it off the nodes.
"""

import posixpath
from collections.abc import Collection

from muster.engine.files.credential_names import is_written_by_ci
from muster.engine.files.file_tree import FileTree, in_bucket
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState, Manifest
from muster.schemas.patterns import Patterns
from muster.schemas.spec import ClusterSpec


def leftovers(spec: ClusterSpec, files: Manifest, withheld: Collection[str], state: ClusterState | None) -> Manifest:
    """Returns the part of the applied manifest that is to count as unchanged."""
    applied = state.applied_files if state else {}
    if applied == files:
        return {}
    # CI names its file anew for each run, so the one that was sent is no longer here.
    gone = applied.keys() - files.keys()
    found = {path: applied[path] for path in gone if path in withheld or is_written_by_ci(posixpath.basename(path))}
    if not found or files | found == applied:
        return found
    return {path: file_hash for path, file_hash in found.items() if in_bucket(path) or _is_watched(spec, path)}


def as_planned(tree: FileTree, spec: ClusterSpec, planned: str | None, state: ClusterState | None) -> FileTree:
    """Returns the tree with the manifest that the plan was made from, if only withheld files set them apart."""
    # A saved plan may be from a release that withheld nothing.
    for counted in (leftovers(spec, tree.manifest, tree.withheld, state), tree.withheld):
        if counted and fingerprint(tree.manifest | counted) == planned:
            return FileTree(tree.entries, tree.roots, tree.diagnostics, tree.withheld, counted)
    return tree


def _is_watched(spec: ClusterSpec, path: str) -> bool:
    watches = (script.watch for script in (spec.setup, spec.run) if script and script.watch)
    short = path.removeprefix(spec.script_folder + "/")
    return any(
        Patterns(line[1:] if line.startswith("./") else line for line in watch).selects(short) for watch in watches
    )
