"""The action's one comment on a pull request, and the saved plan that its hidden first lines bind it to."""

import hashlib
import io
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from muster.engine.api.reporting import messages
from muster.engine.api.reports import ClusterStatus
from muster.engine.ci import workflow
from muster.engine.ci.github import Comment, GitHub
from muster.engine.ci.workflow import given
from muster.schemas.diagnostics import MusterError, failure, note

_AUTHOR = "github-actions[bot]"  # no person can have this login
_BINDING = re.compile(r"[^\n]*\n<!-- head=([0-9a-f]+) artifact=(\d+) sha256=([0-9a-f]+) -->")
_OUTCOME, _APPLIED = "\n\n<!-- outcome -->\n", "**Applied**"
PLAN_FILE = "reviewed.plan"


class Draft(Struct):
    """A comment that waits for its plan's upload. A failed plan has no digest."""

    key: str
    pull: int
    head: str
    markdown: str
    digest: str | None


def connect() -> GitHub:
    return GitHub(workflow.variable("GITHUB_API_URL"), workflow.variable("GITHUB_REPOSITORY"), given("token"))


def own_comment(hub: GitHub, pull: int, key: str) -> Comment | None:
    own = (c for c in hub.comments(pull) if c.user and c.user.login == _AUTHOR and c.body.startswith(_marker(key)))
    return next(own, None)


def save_draft(draft: Draft) -> None:
    path = workflow.scratch_file("draft.json")
    path.write_bytes(msgspec.json.encode(draft))
    workflow.set_output("draft", path)


def post_draft() -> int:
    draft, hub = msgspec.json.decode(Path(given("draft")).read_bytes(), type=Draft), connect()
    existing = own_comment(hub, draft.pull, draft.key)
    # After the merge, a new plan would count as reviewed although nobody had seen it.
    pull = hub.pull(draft.pull)
    if pull.state != "open" or pull.head.sha != draft.head:
        why = "is closed" if pull.state != "open" else "has a newer push"
        workflow.annotate(messages([note("The comment is left as it is", f"The pull request {why}.")]))
        return 0
    lines = [_marker(draft.key)]
    if draft.digest and (artifact := given("artifact-id")):
        lines.append(f"<!-- head={draft.head} artifact={artifact} sha256={draft.digest} -->")
        closing = "A merge plans again, and applies only what was shown here."
    else:
        closing = "**No plan was saved, so merging applies nothing.**"
    lines += [draft.markdown, "", f"Planned for {draft.head[:12]} in [this run]({workflow.run_url()}). {closing}"]
    if existing:
        hub.edit_comment(existing.id, "\n".join(lines))
    else:
        hub.add_comment(draft.pull, "\n".join(lines))
    return 0


def record_outcome(hub: GitHub, comment: Comment, *, applied: bool) -> None:
    outcome = _APPLIED if applied else "**The apply failed**"
    shown = comment.body.partition(_OUTCOME)[0]
    hub.edit_comment(comment.id, f"{shown}{_OUTCOME}{outcome} in [this run]({workflow.run_url()}).")


def _marker(key: str) -> str:
    return f"<!-- muster plan {key} -->"


def digest(plan: bytes) -> str:
    return hashlib.sha256(plan).hexdigest()


def reviewed_plan(hub: GitHub, commit: str, branch: str, key: str) -> tuple[Comment, bytes]:
    """Finds the plan that was reviewed for a merge, and trusts it only if it is the one that the comment showed."""
    merges = [pull for pull in hub.pulls_with(commit) if pull.merged_at and pull.merge_commit_sha == commit]
    if not (pull := next((merge for merge in merges if merge.base.ref == branch), None)):
        raise _unreviewed(f"no pull request was merged into {branch} as {commit[:12]}")
    name = f"pull request {pull.number}"
    if pull.is_from_fork:
        raise _unreviewed(f"{name} came from a fork, so it was only validated")
    if not (comment := own_comment(hub, pull.number, key)):
        raise _unreviewed(f"{name} has no plan with these `paths` and this `name`")
    if not (match := _BINDING.match(comment.body)):
        raise _unreviewed(f"the last plan of {name} failed")
    head, artifact, plan_digest = match.groups()
    if head != pull.head.sha:
        raise _unreviewed(f"the plan of {name} is for an older push, {head[:12]}")
    if _OUTCOME + _APPLIED in comment.body:
        raise _unreviewed(f"the plan of {name} has been applied already")
    return comment, _download(hub, int(artifact), head, plan_digest, name)


def refuse_older_commit(hub: GitHub, commit: str, changed: Iterable[ClusterStatus]) -> None:
    """Raises if a cluster was applied from a later commit. An old job that is run again would undo those merges."""
    for cluster in changed:
        if cluster.commit and hub.comes_after(cluster.commit, commit):
            raise _unreviewed(f"{cluster.name} has since been applied from a later commit, {cluster.commit[:12]}")


def _download(hub: GitHub, artifact_id: int, head: str, plan_digest: str, name: str) -> bytes:
    artifact = hub.artifact(artifact_id)
    if not artifact or artifact.expired:
        raise _unreviewed(f"the saved plan of {name} has expired or was deleted")
    run = artifact.workflow_run
    if not run or run.head_repository_id != run.repository_id or run.head_sha != head:
        raise _unreviewed(f"the saved plan of {name} was made by a run of a fork or of another commit")
    try:
        plan = zipfile.ZipFile(io.BytesIO(hub.artifact_zip(artifact_id))).read(PLAN_FILE)
    except (zipfile.BadZipFile, KeyError):
        plan = b""
    if digest(plan) != plan_digest:
        raise _unreviewed(f"the saved plan of {name} is not the one that its comment showed")
    return plan


def _unreviewed(cause: str) -> MusterError:
    fix = "Open a pull request from a branch of this repository, even an empty one. Its plan shows every change."
    return failure("No reviewed plan", f"There are changes, but {cause}. Nothing was applied.", fix)
