"""destroy --purge."""

from typing import Any

import click

from muster.engine import api
from muster.engine.cli import common
from muster.engine.plan.model import Plan
from muster.engine.state.store import Store
from muster.engine.views import reporting, reports
from muster.schemas.diagnostics import MusterError, note
from muster.stacks.errors import CloudError, NoAccess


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
                if not isinstance(problem, NoAccess | CloudError):
                    raise
                detail = f"This may pass, and the machines of {cluster.name} may still bill."
                fix = f"Mend it and try again. If the account is gone, run `muster state forget {cluster.name}`."
                raise MusterError(*problem.diagnostics, note("Nothing was forgotten", detail, fix)) from None
            warnings.append(purge.forget(Store(plan.state), cluster.name, problem, cluster.spec))
            common.say(warnings[-1:])
    if common.wants_json():
        common.echo_json(reports.StatusReport(clusters=[], diagnostics=reporting.messages(warnings)))
