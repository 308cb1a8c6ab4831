"""The action's commands, which run muster and publish its JSON report. Each returns the step's exit status."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import click
import msgspec

from muster.engine.api.reporting import messages
from muster.engine.api.reports import ClusterStatus, DriftReport, PlanReport, Report, StatusReport, ValidateReport
from muster.engine.ci import comments, workflow
from muster.engine.ci.base import merge_current_base
from muster.engine.ci.github import Pull, retried
from muster.engine.ci.workflow import PREFIX, Inputs
from muster.engine.views.markdown import markdown_of
from muster.engine.views.plan_text import plan_lines
from muster.schemas.diagnostics import MusterError, failure, note, warning
from muster.schemas.settings import find_settings


def run(inputs: Inputs) -> int:
    if inputs.command in ("validate", "recover"):
        return _run_and_publish(inputs, inputs.command, StatusReport if inputs.command == "recover" else ValidateReport)
    return {"plan": plan, "apply": apply, "drift": drift}[inputs.command](inputs)


def plan(inputs: Inputs) -> int:
    pull = workflow.event_pull()
    if not pull:
        return _plan_and_publish(inputs)[0]
    if (event := workflow.variable("GITHUB_EVENT_NAME")) != "pull_request":
        raise failure("Wrong event", f"A pull request is not planned on {event}.", "Use `on: pull_request`.")
    if pull.is_from_fork:
        detail = "A fork gets no credentials. To plan this, push it to a branch of this repository."
        workflow.annotate(messages([note("Validated, not planned", detail)]))
        workflow.summarize(detail)
        return _run_and_publish(inputs, "validate", ValidateReport)
    return _plan_for_review(inputs, pull)


def _plan_for_review(inputs: Inputs, pull: Pull) -> int:
    saved = workflow.scratch_file(comments.PLAN_FILE)
    try:
        merge_current_base(pull)
        status, _, page = _plan_and_publish(inputs, f"--out={saved}")
    except MusterError as problem:
        status, page = 1, _publish(inputs, "plan", Report(diagnostics=messages(problem.diagnostics)))
    digest = None if status else comments.digest(saved.read_bytes())
    comments.save_draft(comments.Draft(inputs.key, pull.number, pull.head.sha, page, digest))
    if digest:
        workflow.set_output("plan", saved)
        workflow.set_output("artifact", f"muster-plan-{inputs.key}")
    return status


def apply(inputs: Inputs) -> int:
    if workflow.event_pull():
        raise failure("Wrong event", "apply never runs for a pull request's event.", "Use `on: push`.")
    # Planned first, so that a push that changes no cluster needs no review.
    status, planned, _ = _plan_and_publish(inputs)
    if not isinstance(planned, PlanReport) or not planned.resource_changes:
        return status
    hub, commit = comments.connect(), workflow.variable("GITHUB_SHA")
    comment, content = retried(comments.reviewed_plan, hub, commit, workflow.variable("GITHUB_REF_NAME"), inputs.key)
    changed = {change.cluster for change in planned.resource_changes}
    clusters = [cluster for cluster in _stored_clusters(inputs) if cluster.name in changed]
    retried(comments.refuse_older_commit, hub, commit, clusters)
    saved = workflow.scratch_file(comments.PLAN_FILE)
    saved.write_bytes(content)
    options = [f"--reviewed={saved}", *inputs.cap_option]
    if inputs.lock_timeout:
        options.append(f"--lock-timeout={inputs.lock_timeout}")
    if inputs.detach:
        options.append("--detach")
    status = 1
    try:
        status, report = _run_command(inputs, "apply", StatusReport, *options)
        report.diagnostics = [message for message in report.diagnostics if message not in planned.diagnostics]
        _publish(inputs, "apply", report)
    finally:
        try:
            retried(comments.record_outcome, hub, comment, applied=status == 0)
        except MusterError as problem:  # the clusters are as they should be, whatever the comment says
            cause = problem.diagnostics[0]
            workflow.annotate(messages([warning("The comment lacks the outcome", cause.detail, cause.fix)]))
    return status


def drift(inputs: Inputs) -> int:
    status, report = _run_command(inputs, "drift", DriftReport)
    if isinstance(report, DriftReport):
        if report.findings or not status:  # what could not be looked at may have drifted
            workflow.set_output("changes", bool(report.findings))
        for found in report.findings:
            detail = f"{found.kind}: expected {found.expected}, found {found.actual}."
            workflow.annotate(messages([warning(f"Drift in {found.address}", detail)]))
    _publish(inputs, "drift", report)
    return status


def _run_and_publish(inputs: Inputs, command: str, kind: type[Report]) -> int:
    status, report = _run_command(inputs, command, kind)
    _publish(inputs, command, report)
    return status


def _plan_and_publish(inputs: Inputs, *options: str) -> tuple[int, Report, str]:
    status, report = _run_command(inputs, "plan", PlanReport, *options, *inputs.cap_option)
    if isinstance(report, PlanReport):
        if inputs.command == "plan":  # apply prints its own
            click.echo("\n".join(plan_lines(report)))
        workflow.set_output("changes", bool(report.resource_changes))
    return status, report, _publish(inputs, "plan", report)


def _publish(inputs: Inputs, command: str, report: Report) -> str:
    """Writes the annotations and the job's summary, and returns the latter."""
    page = f"### muster {command}: {inputs.subject}\n\n{markdown_of(report)}"
    workflow.annotate(report.diagnostics, inputs.folder)
    workflow.summarize(page)
    return page


def _run_command(inputs: Inputs, command: str, kind: type[Report], *options: str) -> tuple[int, Report]:
    """Returns the exit status and the report, which is a bare Report if the command failed before it had a result."""
    path = workflow.scratch_file(f"{command}.json")
    outcome = _run(inputs.folder, [command, "--format=json", *options, "--", *inputs.paths], path, kind)
    workflow.set_output("report", path)
    return outcome


def _stored_clusters(inputs: Inputs) -> list[ClusterStatus]:
    """Lists the clusters in the store that the paths are planned against, which a muster.toml beside them may name."""
    first = Path(inputs.paths[0])
    with contextlib.chdir(inputs.folder):
        named = find_settings(first if first.is_dir() else first.parent).state
    words = ["state", "list", "--format=json", *([f"--state={named}"] if named else [])]
    _, report = _run(inputs.folder, words, workflow.scratch_file("state.json"), StatusReport)
    if not isinstance(report, StatusReport):
        raise failure("Cannot read the store", "The job's log says why.", "Run the job again.")
    return report.clusters


def _run(folder: Path, words: list[str], path: Path, kind: type[Report]) -> tuple[int, Report]:
    command = [str(Path(sys.executable).with_name("muster")), *words]
    # A spec can name any variable as a secret, so GitHub's token is kept from it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    with path.open("wb") as stream:
        child = subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=stream)
    status = _wait(child)
    for shape in (kind, Report):
        with contextlib.suppress(msgspec.DecodeError):
            return status, msgspec.json.decode(path.read_bytes(), type=shape)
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
