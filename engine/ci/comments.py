"""The action's one comment on a pull request. Its hidden first lines bind what it shows to a saved plan."""

import re
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from muster.engine.api.reporting import messages
from muster.engine.ci import workflow
from muster.engine.ci.github import Comment, GitHub
from muster.engine.ci.inputs import given
from muster.schemas.diagnostics import note

_AUTHOR = "github-actions[bot]"  # no person can have this login
_BINDING = re.compile(r"[^\n]*\n<!-- head=([0-9a-f]+) artifact=(\d+) sha256=([0-9a-f]+) -->")
_OUTCOME, _APPLIED = "\n\n<!-- outcome -->\n", "**Applied**"


class Binding(NamedTuple):
    head: str
    artifact: int
    digest: str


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


def binding_of(comment: Comment) -> Binding | None:
    match = _BINDING.match(comment.body)
    return Binding(match[1], int(match[2]), match[3]) if match else None


def was_applied(comment: Comment) -> bool:
    return _OUTCOME + _APPLIED in comment.body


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
