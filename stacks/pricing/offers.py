"""Finding the machines that fit a request, by price."""

import math
import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from muster.schemas.accelerators import respelled
from muster.schemas.diagnostics import did_you_mean, listed
from muster.schemas.spec import Quantity, Resources
from muster.stacks.pricing.price_tables import MachineType, PriceTable


class Offer(Struct, frozen=True):
    machine: MachineType
    region: str
    spot: bool
    price: float | None  # None when the catalog does not know it

    @property
    def ceiling(self) -> float:
        """For ordering and for limits: spot never costs more than on-demand."""
        return self.price or min(self.machine.prices.values(), default=math.inf)


def fits(machine: MachineType, wanted: Resources) -> bool:
    """With no size named, a machine without GPUs has 8 vCPUs or more, and 4 GB for each."""
    cpus, memory = wanted.cpus, wanted.memory
    if wanted.instance_type:
        if wanted.instance_type.lower() != machine.name.lower():
            return False
        if not machine.cpus:  # not in the catalog, so the spec's word is taken
            return True
    elif not wanted.accelerators:
        cpus = cpus or (None if memory else Quantity(8, or_more=True))
        memory = memory or Quantity(4, or_more=True, per_cpu=True)
    is_implied = bool(wanted.instance_type) and not (wanted.accelerators or machine.is_attached)
    gpus = respelled(machine.accelerators)
    if wanted.instance_type:  # a spec counts whole GPUs, and some types have a share of one
        gpus = {name: math.ceil(count) for name, count in gpus.items()}
    gpus_fit = gpus == respelled(wanted.accelerators) or is_implied
    return gpus_fit and _meets(machine.cpus, cpus, 1) and _meets(machine.memory, memory, machine.cpus)


def _meets(actual: float, wanted: Quantity | None, cpus: float) -> bool:
    if wanted is None:
        return True
    amount = wanted.amount * (cpus if wanted.per_cpu else 1)
    return actual >= amount if wanted.or_more else actual == amount


def unlisted(name: str, wanted: Resources) -> MachineType:
    return MachineType(name.lower(), dict(wanted.accelerators), 0, 0, {})


def find_offers(catalog: PriceTable, wanted: Resources, regions: Sequence[str], *, named: bool) -> list[Offer]:
    """Cheapest first, then in the order of `regions`. A region that was `named` needs no price."""
    machines = [machine for machine in catalog.types.values() if fits(machine, wanted)]
    if wanted.instance_type and wanted.instance_type.lower() not in catalog.types:
        machines = [unlisted(wanted.instance_type, wanted)]
    offers = list(_offers(catalog, machines, regions, wanted.use_spot, guess=False))
    if not offers and (named or not any(machine.prices for machine in machines)):
        offers = list(_offers(catalog, machines, regions, wanted.use_spot, guess=True))
    affordable = (offer for offer in offers if offer.ceiling <= (wanted.max_hourly_cost or math.inf))

    def order(offer: Offer) -> tuple[float, int, float, str]:
        size = 0 if offer.machine.prices else offer.machine.cpus  # with no price, the smallest is likely the cheapest
        return offer.ceiling, regions.index(offer.region), size, offer.machine.name

    return sorted(affordable, key=order)


def _offers(
    catalog: PriceTable, machines: list[MachineType], regions: Sequence[str], spot: bool, guess: bool
) -> Iterator[Offer]:
    known_regions = catalog.regions if guess else set()
    for machine in machines:
        prices = machine.spot_prices if spot else machine.prices
        is_listed = bool(machine.prices or machine.spot_prices or machine.is_attached)
        for region in regions:
            # Only the full catalog is believed when it says that a machine is not in a region.
            is_gap = guess and not (catalog.is_full and is_listed and region in known_regions)
            if region in prices or is_gap or (region in machine.prices and not catalog.is_full):
                yield Offer(machine, region, spot, prices.get(region))


def nearest(catalog: PriceTable, wanted: Resources) -> str:
    """What comes closest to a request that nothing meets."""
    known = (m for m in catalog.types.values() if m.prices or (m.accelerators and not m.is_attached))
    machines = sorted(known, key=lambda m: min(m.prices.values(), default=math.inf))
    fitting = [machine for machine in machines if fits(machine, wanted)]
    if fitting:
        best = fitting[0]
        prices = (best.spot_prices if wanted.use_spot else None) or best.prices
        if not prices:
            return f"The nearest is {_described(best)}, whose price is unknown."
        return (
            f"The nearest is {_described(best)}, from ${min(prices.values()):.2f} an hour, in {listed(sorted(prices))}."
        )
    if wanted.instance_type:
        return f"That type is {_described(catalog.types[wanted.instance_type.lower()])}."
    kinds = respelled(wanted.accelerators).keys()
    alike = [machine for machine in machines if respelled(machine.accelerators).keys() == kinds]
    if not alike:
        names = sorted({name for machine in machines for name in machine.accelerators})
        families = dict.fromkeys(re.sub(r"^(tpu-.*-)[0-9]+$", r"\1N", name) for name in names)
        return f"{did_you_mean(''.join(wanted.accelerators), names)} There is: {', '.join(families)}.".lstrip()

    def distance(machine: MachineType) -> tuple[float, float]:
        sizes = ((machine.cpus, wanted.cpus, 1.0), (machine.memory, wanted.memory, machine.cpus))
        gaps = (
            abs(math.log(have / max(want.amount, 0.1)))
            for have, want, cpus in sizes
            if want and not _meets(have, want, cpus)
        )
        return abs(sum(machine.accelerators.values()) - sum(wanted.accelerators.values())), sum(gaps)

    return f"The nearest: {'; '.join(map(_described, sorted(alike, key=distance)[:2]))}."


def _described(machine: MachineType) -> str:
    gpus = "".join(f"{name}:{count:g}, " for name, count in machine.accelerators.items())
    return f"{machine.name} ({gpus}{machine.cpus:g} vCPUs, {machine.memory:g} GB)"
