"""Reads `workdir` and `file_mounts`."""

import re

from muster.schemas.diagnostics import Diagnostic, collecting, failure, warning
from muster.schemas.document import Field
from muster.schemas.shared_keys import node_path
from muster.schemas.spec import BucketMount, Checkout, Mount
from muster.schemas.task.buckets import has_unfilled_env, read_bucket
from muster.schemas.task.variables import Variables

WORKDIR = "~/sky_workdir"
# Neither can begin like an option, and none of git's forms that run a command, such as ext::, is among them.
_URL = r"((https?|ssh|git)://([\w.-]+@)?[\w\[]|file:///|/|([\w][\w.-]*@)?\w[\w.-]*:(?![:-]|//))[^\s\0]+"
_REF = r"[^\s\0:^~?*\[\\+-][^\s\0:^~?*\[\\]*"
_CREDENTIALS = r"(?i)https?://[^/]*@|[^/]*://[^/@]*:[^/]*@|[^/@]*:[^/@]*@|.*\?"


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
            typed = filled(key, field)
            if not (target := node_path(typed, WORKDIR)):
                detail = f'"{typed}" cannot be a target: it must be a path below /, with no ".." in it.'
                fix = "Write the node's path first: `/data: ./data`."
                raise failure("Invalid mount target", detail, fix, at=field.path)
            if target in mounts or target in buckets or (is_cloned and target == WORKDIR):
                detail = f"Another mount already fills {target}."
                raise failure("Two mounts, one target", detail, "Give each its own target.", at=field.path)
            if isinstance(field.value, dict) or "://" in filled(field.text, field):
                if not has_unfilled_env(field, variables):
                    buckets[target], uploads = read_bucket(target, field, variables, problems)
                    mounts |= {f"{upload.target} from {upload.source}": upload for upload in uploads}
                continue
            if key.endswith("/") or field.text.endswith("/"):
                detail = "It changes nothing: a file becomes the target, and a folder's contents fill it."
                problems.append(warning("Trailing slash in a mount", detail, at=field.path))
            mounts[target] = Mount(filled(field.text, field), target, ("file_mounts", key))
    # The inner of two nested mounts goes last, and so wins.
    return tuple(sorted(mounts.values(), key=lambda mount: mount.target)), tuple(buckets.values())


def read_checkout(workdir: Field, variables: Variables) -> Checkout:
    """Reads a `workdir` that is a git repository. No diagnostic repeats the URL, which may hold a token."""
    url, ref = (variables.fill_path(workdir[key].text, workdir[key]).strip() for key in ("url", "ref"))
    at = (workdir["url"] or workdir).path
    if re.match(_CREDENTIALS, url):
        fix = "Take them out, and export GIT_TOKEN or GIT_SSH_KEY_PATH before you apply."
        raise failure("Credentials in a URL", "workdir.url is shown in the plan, and kept in state.", fix, at=at)
    if not (re.fullmatch(_URL, url) or variables.is_unfilled(url)):
        fix = "Write it like {url: https://example.com/team/repo.git, ref: main}"
        raise failure("Invalid value", "workdir.url must be a git repository's address.", fix, at=at)
    if ref and not re.fullmatch(_REF, ref):
        detail = f'"{ref}" is not a branch, a tag or a commit.'
        raise failure("Invalid value", detail, "Write it like main or v1.2", at=workdir["ref"].path)
    return Checkout(url, ref or None)
