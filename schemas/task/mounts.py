"""`workdir` and `file_mounts`."""

import posixpath
import re

from muster.schemas.diagnostics import Diagnostic, failure, warning
from muster.schemas.document import Field
from muster.schemas.spec import BucketMount, Mount
from muster.schemas.task.buckets import awaits_an_env, read_bucket
from muster.schemas.task.resources import collecting
from muster.schemas.task.variables import Variables

WORKDIR = "~/sky_workdir"


def read_mounts(
    root: Field, variables: Variables, problems: list[Diagnostic]
) -> tuple[tuple[Mount, ...], tuple[BucketMount, ...]]:
    filled = variables.fill_path
    mounts: dict[str, Mount] = {}
    buckets: dict[str, BucketMount] = {}
    workdir = root["workdir"]
    is_cloned = isinstance(workdir.value, dict)
    if workdir and not is_cloned:
        with collecting(problems):
            mounts[WORKDIR] = Mount(filled(workdir.text, workdir), WORKDIR, ("workdir",))
    for key, field in root["file_mounts"].entries().items():
        with collecting(problems):
            target = _target(filled(key, field), field)
            if target in mounts or target in buckets or (is_cloned and target == WORKDIR):
                detail = f"Another mount already fills {target}."
                raise failure("Two mounts, one target", detail, "Give each its own target.", at=field.path)
            if isinstance(field.value, dict) or "://" in filled(field.text, field):
                if not awaits_an_env(field, variables):
                    buckets[target], uploads = read_bucket(target, field, variables, problems)
                    mounts |= {f"{upload.target} from {upload.source}": upload for upload in uploads}
                continue
            if key.endswith("/") or field.text.endswith("/"):
                detail = "It changes nothing: a file becomes the target, and a folder's contents fill it."
                problems.append(warning("Trailing slash in a mount", detail, at=field.path))
            mounts[target] = Mount(filled(field.text, field), target, ("file_mounts", key))
    # The inner of two nested mounts goes last, and so wins.
    return tuple(sorted(mounts.values(), key=lambda mount: mount.target)), tuple(buckets.values())


def _target(typed: str, field: Field) -> str:
    anchored = typed if typed == "~" or typed.startswith(("/", "~/")) else f"{WORKDIR}/{typed}"
    target = posixpath.normpath(anchored).replace("//", "/")
    if "://" in typed or re.search("[\0\n]", typed) or ".." in typed.split("/") or target == "/":
        detail = f'"{typed}" cannot be a target: it must be a path below /, with no ".." in it.'
        raise failure("Invalid mount target", detail, "Write the node's path first: `/data: ./data`.", at=field.path)
    return target
