"""The action's commands. Each returns the step's exit status."""

import click

from muster.engine.api.reporting import messages
from muster.engine.api.reports import DriftReport, PlanReport, Report, StatusReport, ValidateReport
from muster.engine.ci import comments, reviewed, workflow
from muster.engine.ci.base import merge_current_base
from muster.engine.ci.github import Pull, retried
from muster.engine.ci.inputs import Inputs
from muster.engine.ci.invoke import Outcome, muster, stored_clusters
from muster.engine.views.markdown import markdown_of
from muster.engine.views.plan_text import plan_lines
from muster.schemas.diagnostics import MusterError, failure, note, warning


def run(inputs: Inputs) -> int:
    if inputs.command in ("validate", "recover"):
        return _run_and_publish(inputs, inputs.command, StatusReport if inputs.command == "recover" else ValidateReport)
    return {"plan": plan, "apply": apply, "drift": drift}[inputs.command](inputs)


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
        return _run_and_publish(inputs, "validate", ValidateReport)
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
    found = retried(reviewed.find, hub, commit, workflow.variable("GITHUB_REF_NAME"), inputs.key)
    changed = {change.cluster for change in planned.resource_changes}
    clusters = [cluster for cluster in stored_clusters(inputs) if cluster.name in changed]
    retried(reviewed.refuse_older_commit, hub, commit, clusters)
    saved = workflow.scratch_file(reviewed.FILE_NAME)
    saved.write_bytes(found.plan)
    options = [f"--reviewed={saved}", *inputs.cap_option]
    if inputs.lock_timeout:
        options.append(f"--lock-timeout={inputs.lock_timeout}")
    if inputs.detach:
        options.append("--detach")
    status = 1
    try:
        status, report = muster(inputs, "apply", StatusReport, *options)
        report.diagnostics = [message for message in report.diagnostics if message not in planned.diagnostics]
        _publish(inputs, "apply", report)
    finally:
        try:
            retried(comments.record_outcome, hub, found.comment, applied=status == 0)
        except MusterError as problem:  # the clusters are as they should be, whatever the comment says
            cause = problem.diagnostics[0]
            workflow.annotate(messages([warning("The comment lacks the outcome", cause.detail, cause.fix)]))
    return status


def drift(inputs: Inputs) -> int:
    status, report = muster(inputs, "drift", DriftReport)
    if isinstance(report, DriftReport):
        if report.findings or not status:  # what could not be looked at may have drifted
            workflow.set_output("changes", bool(report.findings))
        for found in report.findings:
            detail = f"{found.kind}: expected {found.expected}, found {found.actual}."
            workflow.annotate(messages([warning(f"Drift in {found.address}", detail)]))
    _publish(inputs, "drift", report)
    return status


def _run_and_publish(inputs: Inputs, command: str, kind: type[Report]) -> int:
    status, report = muster(inputs, command, kind)
    _publish(inputs, command, report)
    return status


def _plan_and_publish(inputs: Inputs, *options: str) -> tuple[Outcome, str]:
    outcome = muster(inputs, "plan", PlanReport, *options, *inputs.cap_option)
    if isinstance(outcome.report, PlanReport):
        if inputs.command == "plan":  # apply prints its own
            click.echo("\n".join(plan_lines(outcome.report)))
        workflow.set_output("changes", bool(outcome.report.resource_changes))
    return outcome, _publish(inputs, "plan", outcome.report)


def _publish(inputs: Inputs, command: str, report: Report) -> str:
    """Writes the annotations and the job's summary, and returns the latter."""
    page = f"### muster {command}: {inputs.subject}\n\n{markdown_of(report)}"
    workflow.annotate(report.diagnostics, inputs.folder)
    workflow.summarize(page)
    return page
