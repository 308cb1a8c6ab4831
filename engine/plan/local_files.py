"""Finds the local files that a cluster was applied from, from any folder of its project."""

import os
from pathlib import Path

from msgspec.structs import replace

from muster.engine.files.file_tree import FileTree
from muster.engine.files.scanning import scan
from muster.engine.files.withheld_files import leftovers
from muster.engine.plan import origins
from muster.engine.state.model import ClusterState, Manifest
from muster.engine.state.store import Store
from muster.schemas.spec import Mount


def spec_path_here(state: ClusterState, store: Store) -> Path | None:
    """Returns the cluster's spec, or None if the current folder is not in its project."""
    root = origins.root_above(Path.cwd())
    path = root / state.origin.file
    return path if path.is_file() and not origins.is_another_projects(state, root, store) else None


def applied_mounts(state: ClusterState, spec_path: Path) -> tuple[Mount, ...]:
    """Returns the mounts as last applied. Relative sources start where they did then, whatever the current folder."""
    base = ((origins.project_root(spec_path) / state.origin.file).parent / state.origin.base).resolve()
    return tuple(replace(mount, source=str(base / os.path.expanduser(mount.source))) for mount in state.spec.mounts)  # noqa: PTH111


def scan_as_applied(state: ClusterState, spec_path: Path) -> FileTree:
    spec = replace(state.spec, mounts=applied_mounts(state, spec_path))
    return scan(spec, spec_path, state.origin.among_specs)


def counted_files(state: ClusterState, tree: FileTree) -> Manifest:
    """Returns the manifest that a plan would compare with the nodes'."""
    return tree.manifest | leftovers(state.spec, tree.manifest, tree.withheld, state)
