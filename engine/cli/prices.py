"""offers and catalog."""

import click

from muster.engine.cli import common
from muster.engine.views import reporting, text
from muster.schemas.diagnostics import Diagnostic, MusterError, counted, failure
from muster.schemas.loader import resources_from
from muster.stacks import registry
from muster.stacks.errors import NotThisCloud
from muster.stacks.pricing.offers import Offer
from muster.stacks.pricing.price_tables import CREDIT, PUBLIC_ADDRESS, fetch_price_table, store_price_table
from muster.stacks.provider import Catalog


@click.command()
@click.option("--gpus", metavar="NAME[:COUNT]", help="Accelerators for each node.")
@click.option("--cpus", metavar="N[+]", help="vCPUs, exactly or at least.")
@click.option("--memory", metavar="GB[+]", help="Memory, exactly or at least.")
@click.option("--instance-type", metavar="TYPE")
@click.option("--cloud", metavar="CLOUD")
@click.option("--region", metavar="REGION")
@click.option("--spot", "use_spot", flag_value="true", default=None, help="Spot prices.")
@common.options(common.where, common.formats)
def offers(**keys: str | None) -> None:
    """List the machines that fit, cheapest first. Prices are for the machine, without its disk."""
    wanted = resources_from({name: value for name, value in keys.items() if value})
    clouds = [registry.open_catalog(wanted.cloud)] if wanted.cloud else registry.billed_catalogs()
    found: list[tuple[str, Offer]] = []
    asked: list[Catalog] = []
    refusals: list[Diagnostic] = []
    for cloud in clouds:
        try:
            found += ((cloud.name, offer) for offer in cloud.offers(wanted))
            asked.append(cloud)
        except NotThisCloud as refusal:
            refusals += refusal.diagnostics
    if not asked:
        raise MusterError(*refusals)
    if not found:
        nearest = " ".join(f"{cloud.title}: {cloud.nearest(wanted)}" for cloud in asked)
        raise failure("Nothing fits", "No machine meets this request.", nearest)
    common.show(reporting.offers_report(sorted(found, key=lambda pair: pair[1].ceiling)), text.offer_lines)


@click.group()
def catalog() -> None:
    """The price tables that plans use."""


@catalog.command()
@click.option("--from", "source", metavar="FILE", help="A vms.csv, or its address, instead of the public one.")
@click.option("--cloud", metavar="CLOUD", help="Default: all, or the one whose regions the file lists.")
@common.where
def update(source: str | None, cloud: str | None) -> None:
    """Replace the built-in prices with the full public catalog."""
    names = [name for name in registry.priced_names() if cloud in (None, name)]
    if not names:
        raise failure("Which cloud?", f"{cloud} has no prices.", f"Use {' or '.join(registry.priced_names())}.")
    for address in [source] if source else [PUBLIC_ADDRESS.format(cloud=name) for name in names]:
        fetched = fetch_price_table(address)
        if not (
            name := next((name for name in names if any(registry.is_region(name, r) for r in fetched.regions)), None)
        ):
            detail = f"{address} lists none of the regions of {' or '.join(names)}."
            raise failure("Not a price catalog", detail, "Use that cloud's own vms.csv.")
        store_price_table(name, fetched)
        sizes = f"{counted(len(fetched.types), 'machine type')} in {counted(len(fetched.regions), 'region')}"
        click.echo(f"{name}: {sizes}, from {CREDIT}.")
