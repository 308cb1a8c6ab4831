"""What GitHub's runner tells a step, and what a step tells it."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct

from muster.engine.api.reports import Message
from muster.engine.ci.github import Pull
from muster.engine.views.inert import defused, inert
from muster.schemas.diagnostics import failure

_LEVELS = {"error": "error", "warning": "warning", "note": "notice"}


class _Event(Struct):
    pull_request: Pull | None = None


def variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise failure("Not in GitHub Actions", f"{name} is not set.", "Elsewhere, run the muster command itself.")
    return value


def event_pull() -> Pull | None:
    """Returns the pull request that started this run, as it was then."""
    return msgspec.json.decode(Path(variable("GITHUB_EVENT_PATH")).read_bytes(), type=_Event).pull_request


def run_url() -> str:
    return f"{variable('GITHUB_SERVER_URL')}/{variable('GITHUB_REPOSITORY')}/actions/runs/{variable('GITHUB_RUN_ID')}"


def scratch_file(name: str) -> Path:
    """Returns a new path outside the checkout, since a file inside would be synced to the nodes."""
    return Path(tempfile.mkdtemp(prefix="muster-", dir=variable("RUNNER_TEMP")), name)


def set_output(name: str, value: str | Path | bool) -> None:
    _append("GITHUB_OUTPUT", f"{name}={str(value).lower() if isinstance(value, bool) else value}\n")


def summarize(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", f"{markdown}\n\n")


def annotate(messages: Iterable[Message], folder: Path = Path()) -> None:
    """Prints messages as annotations. A message's file is relative to `folder`, and an annotation's to the checkout."""
    for message in messages:
        file = message.file and os.path.relpath(folder / message.file)
        place = {"file": file, "line": message.line, "col": message.column}
        wanted = {"title": message.summary} | (place if file and not file.startswith("../") else {})
        properties = ",".join(f"{name}={_property(str(value))}" for name, value in wanted.items() if value)
        lines = "\n".join(filter(None, [message.detail, message.fix])).split("\n")
        print(f"::{_LEVELS[message.severity]} {properties}::{_data(*lines) or _data(message.summary)}", flush=True)


def _data(*lines: str) -> str:
    return "%0A".join(defused(inert(line)).replace("%", "%25") for line in lines)


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")


def _append(name: str, text: str) -> None:
    if path := os.environ.get(name):
        with Path(path).open("a", encoding="utf-8") as stream:
            stream.write(text)
