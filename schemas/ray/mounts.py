"""Reads `file_mounts` and `cluster_synced_files`."""

import re

from muster.schemas.diagnostics import Diagnostic, error, no_effect
from muster.schemas.document import Field
from muster.schemas.ray.defaults import RayFile
from muster.schemas.shared_keys import node_path
from muster.schemas.spec import Mount


def read_mounts(file: RayFile, problems: list[Diagnostic]) -> tuple[Mount, ...]:
    ignore_files = tuple(name.text for name in file["rsync_filter"].items())
    excludes = tuple(re.sub(r"/\*\*\*$", "/", item.text) for item in file["rsync_exclude"].items())  # *** is rsync's
    mounts: dict[tuple[str, bool], Mount] = {}
    for key, source in file["file_mounts"].entries().items():
        target, takes_name = _on_node(key, source, problems), key.endswith("/")
        if "://" in source.text:
            detail = "A Ray file's mounts are local files and folders."
            problems.append(error("Not supported", detail, "Copy it in setup_commands.", at=source.path))
        mount = Mount(source.text, target, ("file_mounts", key), ignore_files, excludes, takes_name)
        if mounts.setdefault((target, takes_name), mount) is not mount:
            detail = f"Another mount already fills {target}."
            problems.append(error("Two mounts, one target", detail, "Give each its own target.", at=source.path))
    if (continuous := file["file_mounts_sync_continuously"]).flag:
        detail = "Files are sent at each apply, and not in between."
        problems.append(no_effect(detail, at=continuous.path))
    # The inner of two nested mounts goes last, and so wins.
    return tuple(mounts[key] for key in sorted(mounts))


def read_head_files(file: RayFile, problems: list[Diagnostic]) -> list[str]:
    return [_on_node(item.text, item, problems) for item in file["cluster_synced_files"].items()]


def _on_node(typed: str, field: Field, problems: list[Diagnostic]) -> str:
    path = node_path(typed, "~")
    if not (typed and path):
        detail = f'"{typed}" must be a path on the node, below /, with no ".." in it.'
        problems.append(error("Invalid path", detail, "Write it like ~/data or /data.", at=field.path))
    return path or typed
