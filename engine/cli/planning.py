"""validate, plan and show."""

from pathlib import Path
from typing import Any

import click

from muster.engine import api
from muster.engine.apply import bills
from muster.engine.cli import common
from muster.engine.plan import cloud_choice, origins, saved
from muster.engine.plan.model import Mode, Plan
from muster.engine.state.store import Store
from muster.engine.views import reporting
from muster.engine.views.plan_text import plan_lines
from muster.engine.views.text import validate_lines
from muster.schemas.loader import load_specs, specs_in
from muster.schemas.spec import Overrides

CHANGES_EXIT_STATUS = 2

redo = common.options(
    click.option("--replace", metavar="ADDRESS", multiple=True, help="Replace a node, such as train.node[2]."),
    click.option("--rerun", metavar="STEP", multiple=True, help="Repeat sync, setup or run."),
)


@click.command()
@click.argument("paths", nargs=-1, required=True, type=Path)
@common.options(common.overrides, common.where, common.formats)
def validate(paths: tuple[Path, ...], **overrides: Any) -> int:
    """Check specs, and report every mistake."""
    files, diagnostics = load_specs(paths, Overrides(**overrides))
    diagnostics += [file.document.locate(found) for file in files for found in cloud_choice.lacking_clouds(file)]
    specs = [(file.spec, cloud_choice.named_cloud(file) or file.settings.cloud) for file in files]
    report = reporting.validate_report(specs, diagnostics)
    common.show(report, validate_lines)
    return 0 if report.valid else 1


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--out", type=Path, help="Save the plan, for `muster apply FILE`.")
@click.option("--destroy", is_flag=True, help="Plan the clusters' destruction.")
@click.option("--refresh", is_flag=True, help="First look for drift, and plan its repair.")
@click.option("--detailed-exitcode", is_flag=True, help="Exit 2 when there are changes.")
@common.options(redo, common.cost_cap, common.overrides, common.where, common.formats_for_review)
def plan(
    paths: tuple[str, ...],
    out: Path | None,
    destroy: bool,
    refresh: bool,
    detailed_exitcode: bool,
    **keys: Any,
) -> int:
    """Show what apply would do. Offline, unless --refresh is given."""
    if destroy:
        made = plan_targets(paths, keys["name"], "destroy", refresh=refresh)
    else:
        made = plan_paths(paths, repair=refresh, **keys)
    if out:
        saved.write_plan(made, out)
    common.show(reporting.plan_report(made), plan_lines)
    if out and not common.wants_json():
        click.echo(f"Saved. To do exactly this: muster apply {out}", err=True)
    return CHANGES_EXIT_STATUS if detailed_exitcode and made.changes else 0


@click.command()
@click.argument("planfile", type=Path)
@common.options(common.where, common.formats_for_review)
def show(planfile: Path) -> None:
    """Show a saved plan."""
    common.show(reporting.plan_report(saved.read_plan(planfile)), plan_lines)


def plan_paths(
    paths: tuple[str, ...],
    *,
    replace: tuple[str, ...],
    rerun: tuple[str, ...],
    max_hourly_cost: float | None,
    repair: bool,
    for_apply: bool = False,
    lock_timeout: float = 0.0,
    **overrides: Any,
) -> Plan:
    """A folder stands for all its clusters, those whose files have gone included."""
    store = Store(common.store_address(paths))
    folders = [] if overrides["name"] else [Path(path) for path in paths if not Path(path).is_file()]

    def was_emptied(folder: Path) -> bool:  # git takes a folder away with its last file
        has_had_clusters = folder.is_dir() and store.blobs.children("clusters")
        return not specs_in(folder) and bool(has_had_clusters or origins.orphans(store, [folder], ())[0])

    emptied = [folder for folder in folders if was_emptied(folder)]
    specs = api.load(*(path for path in paths if Path(path) not in emptied), **overrides)
    manner = {"refresh": for_apply, "repair": repair}
    state = common.chosen.get("state")
    with bills.reported_on_failure(store, [file.spec.name for file in specs] if for_apply else ()):
        for file in specs if lock_timeout else ():
            store.wait_until_free(file.spec.name, lock_timeout)
        return api.plan(
            specs, state=state, replace=replace, rerun=rerun, folders=folders, max_hourly_cost=max_hourly_cost, **manner
        )


def plan_targets(
    targets: tuple[str, ...], name: str | None, mode: Mode, *, refresh: bool, lock_timeout: float = 0.0
) -> Plan:
    """A target is a cluster's name or, failing that, the spec or folder that clusters were applied from."""
    address = common.store_address(targets)
    store = Store(address)
    names = [name] if name else []
    for target in () if name else targets:
        if store.read(target) or not Path(target).exists():
            names.append(target)
        else:
            names += origins.stored_names(Path(target), store)
    for cluster in names if lock_timeout else ():
        store.wait_until_free(cluster, lock_timeout)
    return api.plan_stored(names, mode, address, refresh=refresh)
