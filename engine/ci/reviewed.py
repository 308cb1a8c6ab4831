"""Finds the plan that was reviewed for a merge, and trusts it only if it is the one that the comment showed."""

import hashlib
import io
import zipfile
from collections.abc import Iterable
from typing import NamedTuple

from muster.engine.api.reports import ClusterStatus
from muster.engine.ci.comments import Binding, binding_of, own_comment, was_applied
from muster.engine.ci.github import Comment, GitHub
from muster.schemas.diagnostics import MusterError, failure

FILE_NAME = "reviewed.plan"


class Reviewed(NamedTuple):
    comment: Comment
    plan: bytes


def digest(plan: bytes) -> str:
    return hashlib.sha256(plan).hexdigest()


def find(hub: GitHub, commit: str, branch: str, key: str) -> Reviewed:
    merges = (
        p for p in hub.pulls_with(commit) if p.merged_at and p.merge_commit_sha == commit and p.base.ref == branch
    )
    if not (pull := next(merges, None)):
        raise _unreviewed(f"no pull request was merged into {branch} as {commit[:12]}")
    name = f"pull request {pull.number}"
    if pull.is_from_fork:
        raise _unreviewed(f"{name} came from a fork, so it was only validated")
    if not (comment := own_comment(hub, pull.number, key)):
        raise _unreviewed(f"{name} has no plan with these `paths` and this `name`")
    if not (binding := binding_of(comment)):
        raise _unreviewed(f"the last plan of {name} failed")
    if binding.head != pull.head.sha:
        raise _unreviewed(f"the plan of {name} is for an older push, {binding.head[:12]}")
    if was_applied(comment):
        raise _unreviewed(f"the plan of {name} has been applied already")
    return Reviewed(comment, _download(hub, binding, name))


def refuse_older_commit(hub: GitHub, commit: str, changed: Iterable[ClusterStatus]) -> None:
    """Raises if a cluster was applied from a later commit. An old job that is run again would undo those merges."""
    for cluster in changed:
        if cluster.commit and hub.comes_after(cluster.commit, commit):
            raise _unreviewed(f"{cluster.name} has since been applied from a later commit, {cluster.commit[:12]}")


def _download(hub: GitHub, binding: Binding, name: str) -> bytes:
    artifact = hub.artifact(binding.artifact)
    if not artifact or artifact.expired:
        raise _unreviewed(f"the saved plan of {name} has expired or was deleted")
    run = artifact.workflow_run
    if not run or run.head_repository_id != run.repository_id or run.head_sha != binding.head:
        raise _unreviewed(f"the saved plan of {name} was made by a run of a fork or of another commit")
    try:
        plan = zipfile.ZipFile(io.BytesIO(hub.artifact_zip(binding.artifact))).read(FILE_NAME)
    except (zipfile.BadZipFile, KeyError):
        plan = b""
    if digest(plan) != binding.digest:
        raise _unreviewed(f"the saved plan of {name} is not the one that its comment showed")
    return plan


def _unreviewed(cause: str) -> MusterError:
    fix = "Open a pull request from a branch of this repository, even an empty one. Its plan shows every change."
    return failure("No reviewed plan", f"There are changes, but {cause}. Nothing was applied.", fix)
