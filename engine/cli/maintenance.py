"""force-unlock and doctor."""

from typing import Any

import click

from muster.engine import api
from muster.engine.apply.doctor import diagnose, examine
from muster.engine.cli import common
from muster.engine.state.store import Store
from muster.engine.views import reporting, reports, text
from muster.schemas.diagnostics import failure, has_errors


@click.command("force-unlock")
@click.argument("lock_id")
@click.option("-y", "--yes", is_flag=True, hidden=True, expose_value=False)
@common.where
def force_unlock(lock_id: str) -> None:
    """Remove a lock whose holder has gone. A holder that is still there stops before its next write."""
    store = common.open_store()
    freed = [name for name in store.names() if store.lock(name).force(lock_id)]
    if not freed:
        raise failure(
            "No such lock", f"No lock in {store.address} has the id {lock_id}.", "`muster status` shows locks."
        )
    click.echo(f"{freed[0]} is unlocked.")


@click.command()
@click.argument("paths", nargs=-1)
@common.options(common.overrides, common.where, common.formats)
def doctor(paths: tuple[str, ...], **overrides: Any) -> int:
    """Check the tools, the store and the clouds, and run the preflight of specs. Missing tools are fetched."""
    store = Store(common.store_address(paths))
    general = list(diagnose(store))
    findings = examine(store, general, api.plan(api.load(*paths, **overrides), state=store.address))
    if common.wants_json():
        common.echo_json(reports.Report(diagnostics=reporting.messages(findings)))
    else:
        common.echo_lines(
            text.table([("ok", found.summary, found.detail) for found in findings if found.severity == "note"])
        )
        common.echo_lines(
            text.message_lines(reporting.messages(found for found in findings if found.severity != "note"))
        )
    return int(has_errors(findings))
