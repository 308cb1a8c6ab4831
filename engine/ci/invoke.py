"""Runs the muster command, and reads its JSON report."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import msgspec

from muster.engine.api.reports import ClusterStatus, Report, StatusReport
from muster.engine.ci import workflow
from muster.engine.ci.inputs import PREFIX, Inputs
from muster.schemas.diagnostics import failure
from muster.schemas.settings import find_settings


class Outcome(NamedTuple):
    """A command's exit status and report, which is a bare Report if it failed before it had a result."""

    status: int
    report: Report


def muster(inputs: Inputs, command: str, kind: type[Report], *options: str) -> Outcome:
    path = workflow.scratch_file(f"{command}.json")
    outcome = _run(inputs.folder, [command, "--format=json", *options, "--", *inputs.paths], path, kind)
    workflow.set_output("report", path)
    return outcome


def stored_clusters(inputs: Inputs) -> list[ClusterStatus]:
    """Lists the clusters in the store that the paths are planned against, which a muster.toml beside them may name."""
    first = Path(inputs.paths[0])
    with contextlib.chdir(inputs.folder):
        named = find_settings(first if first.is_dir() else first.parent).state
    words = ["state", "list", "--format=json", *([f"--state={named}"] if named else [])]
    report = _run(inputs.folder, words, workflow.scratch_file("state.json"), StatusReport).report
    if not isinstance(report, StatusReport):
        raise failure("Cannot read the store", "The job's log says why.", "Run the job again.")
    return report.clusters


def _run(folder: Path, words: list[str], path: Path, kind: type[Report]) -> Outcome:
    command = [str(Path(sys.executable).with_name("muster")), *words]
    # A spec can name any variable as a secret, so GitHub's token is kept from it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    with path.open("wb") as stream:
        child = subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=stream)
    status = _wait(child)
    for shape in (kind, Report):
        with contextlib.suppress(msgspec.DecodeError):
            return Outcome(status, msgspec.json.decode(path.read_bytes(), type=shape))
    detail = f"muster {words[0]} ended with status {status}, and the job's log says why."
    raise failure("muster gave no report", detail, "Check the action's inputs.")


def _wait(child: subprocess.Popen[bytes]) -> int:
    """Waits, and passes signals on. A cancelled job signals only this process, and muster must free its locks."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.signal(number, lambda *_: child.terminate()) for number in numbers]
    try:
        return child.wait()
    finally:
        for number, handler in zip(numbers, handlers, strict=True):
            signal.signal(number, handler)
