"""The action's commands. Each returns the step's exit status."""

import click

from muster.engine.api.reporting import messages
from muster.engine.api.reports import DriftReport, PlanReport, Report, StatusReport, ValidateReport
from muster.engine.ci import comments, reviewed, workflow
from muster.engine.ci.base import merge_current_base
from muster.engine.ci.github import Pull
from muster.engine.ci.inputs import Inputs
from muster.engine.ci.invoke import Outcome, muster, stored_clusters
from muster.engine.views import markdown
from muster.engine.views.plan_text import plan_lines
from muster.schemas.diagnostics import MusterError, failure, note, warning


def run(inputs: Inputs) -> int:
    commands = {"validate": validate, "plan": plan, "apply": apply, "drift": drift, "recover": recover}
    return commands[inputs.command](inputs)


def validate(inputs: Inputs) -> int:
    outcome = muster(inputs, "validate", ValidateReport)
    _publish(inputs, "validate", outcome.report)
    return outcome.status


def plan(inputs: Inputs) -> int:
    pull = workflow.event_pull()
    if not pull:
        return _plan_and_publish(inputs)[0].status
    if (event := workflow.variable("GITHUB_EVENT_NAME")) != "pull_request":
        raise failure("Wrong event", f"A pull request is not planned on {event}.", "Use `on: pull_request`.")
    if pull.is_from_fork:
        detail = "A fork gets no credentials. To plan this, push it to a branch of this repository."
        workflow.annotate(messages([note("Validated, not planned", detail)]))
        workflow.summarize(detail)
        return validate(inputs)
    return _plan_for_review(inputs, pull)


def _plan_for_review(inputs: Inputs, pull: Pull) -> int:
    saved = workflow.scratch_file(reviewed.FILE_NAME)
    try:
        merge_current_base(pull)
        (status, _), page = _plan_and_publish(inputs, f"--out={saved}")
    except MusterError as problem:
        status, page = 1, _publish(inputs, "plan", Report(diagnostics=messages(problem.diagnostics)))
    digest = None if status else reviewed.digest(saved.read_bytes())
    comments.save_draft(comments.Draft(inputs.key, pull.number, pull.head.sha, page, digest))
    if digest:
        workflow.set_output("plan", saved)
        workflow.set_output("artifact", f"muster-plan-{inputs.key}")
    return status


def apply(inputs: Inputs) -> int:
    if workflow.event_pull():
        raise failure("Wrong event", "apply never runs for a pull request's event.", "Use `on: push`.")
    # Planned first, so that a push that changes no cluster needs no review.
    status, planned = _plan_and_publish(inputs)[0]
    if not isinstance(planned, PlanReport) or not planned.resource_changes:
        return status
    hub, commit = comments.connect(), workflow.variable("GITHUB_SHA")
    found = reviewed.find(hub, commit, workflow.variable("GITHUB_REF_NAME"), inputs.key)
    changed = {change.cluster for change in planned.resource_changes}
    reviewed.refuse_going_back(hub, commit, [cluster for cluster in stored_clusters(inputs) if cluster.name in changed])
    saved = workflow.scratch_file(reviewed.FILE_NAME)
    saved.write_bytes(found.plan)
    options = [f"--reviewed={saved}", *inputs.cap_option]
    options += [f"--lock-timeout={inputs.lock_timeout}"] * bool(inputs.lock_timeout) + ["--detach"] * inputs.detach
    status = 1
    try:
        status, report = muster(inputs, "apply", StatusReport, *options)
        report.diagnostics = [message for message in report.diagnostics if message not in planned.diagnostics]
        _publish(inputs, "apply", report)
    finally:
        try:
            comments.record_outcome(hub, found.comment, applied=status == 0)
        except MusterError as problem:  # the clusters are as they should be, whatever the comment says
            cause = problem.diagnostics[0]
            workflow.annotate(messages([warning("The comment lacks the outcome", cause.detail, cause.fix)]))
    return status


def drift(inputs: Inputs) -> int:
    status, report = muster(inputs, "drift", DriftReport)
    if isinstance(report, DriftReport):
        if report.findings or not status:  # what could not be looked at may have drifted
            workflow.set_output("changes", bool(report.findings))
        workflow.annotate(
            messages(
                warning(f"Drift in {f.address}", f"{f.kind}: expected {f.expected}, found {f.actual}.")
                for f in report.findings
            )
        )
    _publish(inputs, "drift", report)
    return status


def recover(inputs: Inputs) -> int:
    outcome = muster(inputs, "recover", StatusReport)
    _publish(inputs, "recover", outcome.report)
    return outcome.status


def _plan_and_publish(inputs: Inputs, *options: str) -> tuple[Outcome, str]:
    outcome = muster(inputs, "plan", PlanReport, *options, *inputs.cap_option)
    if isinstance(outcome.report, PlanReport):
        if inputs.command == "plan":  # apply prints its own
            click.echo("\n".join(plan_lines(outcome.report)))
        workflow.set_output("changes", bool(outcome.report.resource_changes))
    return outcome, _publish(inputs, "plan", outcome.report)


def _publish(inputs: Inputs, command: str, report: Report) -> str:
    """Writes the annotations and the job's summary, and returns the latter."""
    page = f"### muster {command}: {inputs.subject}\n\n{_markdown(report)}"
    workflow.annotate(report.diagnostics, inputs.folder)
    workflow.summarize(page)
    return page


def _markdown(report: Report) -> str:
    return markdown.status_markdown(report) if isinstance(report, StatusReport) else markdown.markdown_of(report)
