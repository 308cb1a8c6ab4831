"""destroy --purge."""

from typing import Any

import click

from muster.engine import api
from muster.engine.cli import common
from muster.engine.plan.model import Plan
from muster.engine.state.store import Store
from muster.engine.views import reporting, reports
from muster.schemas.diagnostics import MusterError


def destroy_or_purge(plan: Plan, manner: dict[str, Any]) -> None:
    from muster.engine.apply import purge

    warnings = []
    for cluster in plan.clusters:
        try:
            with common.progress_view(len(plan.clusters)) as view:
                api.apply(api.plan_stored([cluster.name], "destroy", plan.state, refresh=True), on_event=view, **manner)
            click.echo(f"{cluster.name} is destroyed.", err=common.wants_json())
        except MusterError as problem:
            if not purge.is_hopeless(problem):
                raise
            warnings.append(purge.forget(Store(plan.state), cluster, problem))
            common.say(warnings[-1:])
    if common.wants_json():
        common.echo_json(reports.StatusReport(clusters=[], diagnostics=reporting.messages(warnings)))
