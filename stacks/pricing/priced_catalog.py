"""The part of the light half that clouds with a price catalog share: where a spec can land, and at what price."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, MusterError, error, failure, note
from muster.schemas.spec import ClusterSpec, Group, Network, ReadyCheck, Resources
from muster.stacks import resources
from muster.stacks.errors import NotThisCloud
from muster.stacks.machines import Shape, Site
from muster.stacks.pricing import offers, spec_checks
from muster.stacks.pricing.offers import Offer
from muster.stacks.pricing.price_tables import MachineType, PriceTable
from muster.stacks.provider import Candidate, Capabilities, Effect, Proposal

MOST_PLACES = 8
DEFAULT_DISK_GB = 256
_Option = tuple[Offer, Resources]


class PricedCatalog(ABC):
    name: str
    title: str
    store: str
    is_billed = True

    def __init__(self, catalog: PriceTable) -> None:
        self.catalog = catalog

    @abstractmethod
    def default_regions(self) -> list[str]:
        """For a request that names none, in order of preference."""

    @abstractmethod
    def region_of(self, choice: Resources) -> str | None:
        """Raises NotThisCloud if the choice names a place, or anything else, that is not this cloud's."""

    @abstractmethod
    def check_network(self, spec: ClusterSpec) -> None:
        """Raises NotThisCloud."""

    @abstractmethod
    def is_usual(self, machine: MachineType, wanted: Resources) -> bool:
        """Whether it may be chosen without being named."""

    @abstractmethod
    def make_shape(self, offer: Offer, wanted: Resources, spec: ClusterSpec, current: Shape | None) -> Shape:
        """Where the spec is silent, an existing machine keeps what it has: no new default may replace it."""

    @abstractmethod
    def needs_role(self, spec: ClusterSpec, shapes: list[Shape]) -> bool: ...

    @abstractmethod
    def diagnostics(self, spec: ClusterSpec, choice: Resources) -> Iterator[Diagnostic]: ...

    @abstractmethod
    def capabilities(self, shape: Shape) -> Capabilities: ...

    @abstractmethod
    def effects(self, before: Shape, after: Shape) -> Mapping[str, Effect]: ...

    def lacks_driver(self, shape: Shape) -> bool:
        """Whether it has NVIDIA's GPUs, and the default image that has no driver for them."""
        return False

    def portable_pins(self, site: Site) -> dict[str, str]:
        return {}

    def power_off_command(self, shape: Shape) -> str | None:
        return "sudo -n poweroff"

    def default_ready(self, shapes: list[Shape]) -> tuple[ReadyCheck, ...]:
        return ()

    def machine_of(self, shape: Shape) -> MachineType | None:
        return self.catalog.types.get(shape.instance_type)

    def offers(self, wanted: Resources) -> list[Offer]:
        region = self.region_of(wanted)
        regions = [region] if region else self.default_regions()
        if wanted.images and "*" not in wanted.images:
            regions = [name for name in ([region] if region else wanted.images) if name in wanted.images]
        found = offers.find_offers(self.catalog, wanted, regions, named=bool(region or wanted.images))
        return [offer for offer in found if wanted.instance_type or self.is_usual(offer.machine, wanted)]

    def nearest(self, wanted: Resources) -> str:
        return offers.nearest(self.catalog, wanted) + " `muster catalog update` adds more." * (not self.catalog.is_full)

    def propose(self, spec: ClusterSpec, current: Candidate | None, applied: ClusterSpec | None) -> Proposal:
        if applied and resources.fixed_network(applied.network) != resources.fixed_network(spec.network):
            raise _cannot_move("network", ("network",))
        if current and not _is_within(current.site, spec.network):
            raise _cannot_move("zone or project", ("network",))
        self.check_network(spec)
        self._check_zones(spec)
        if foreign := next((bucket for bucket in spec.own_buckets if bucket.store != self.store), None):
            detail = f"{self.title} machines have no role with which to reach {foreign.store}://{foreign.name}."
            fix = "Use the bucket's own cloud. A public bucket can be copied anywhere, with mode: COPY."
            raise NotThisCloud(error("Bucket in another cloud", detail, fix, at=("file_mounts",)))
        said = list(spec_checks.on_buckets(spec))
        head, *others = groups = [self._own_choices(group, said) for group in spec.groups]

        def shape_of(group: Group, option: _Option) -> Shape:
            offer, wanted = option
            wanted = replace(wanted, wants_ml_image=True) if group.container else wanted  # which has docker
            return self.make_shape(offer, wanted, spec, current.shapes.get(group.name) if current else None)

        candidates: dict[object, Candidate] = {}
        refusals: list[MusterError] = []
        for offer, choice in self._options(head, current.site if current else None, current):
            site = current.site if current else Site(offer.region, choice.zone)
            key = (site.region, site.zone, offer.machine.name, *offer.machine.accelerators.items(), offer.spot)
            if key not in candidates and len(candidates) < (1 if current else MOST_PLACES):
                try:
                    rest = {group.name: shape_of(group, self._options(group, site, current)[0]) for group in others}
                except MusterError as refusal:  # the head's next region may have the other machines too
                    refusals.append(refusal)
                    continue
                found = Candidate(site, {head.name: shape_of(head, (offer, choice)), **rest})
                if all(_hosts(found) == _hosts(other) for other in candidates.values()):  # the plan's ranks must hold
                    candidates[key] = found
        if not candidates:
            raise refusals[0]
        if not current and len(groups) > 1 and not head.ordered:
            candidates = dict(sorted(candidates.items(), key=lambda item: _cost(spec, item[1])))
        shapes = [shape for candidate in candidates.values() for shape in candidate.shapes.values()]
        said += self._diagnostics_on(spec, groups, list(candidates.values()), current)
        wanted = resources.wanted_resources(spec, self.needs_role(spec, shapes))
        ready = () if self._runs_without_checks(shapes, current, applied) else self.default_ready(shapes)
        return Proposal(tuple(candidates.values()), tuple(wanted), tuple(dict.fromkeys(said)), ready)

    def _runs_without_checks(self, shapes: list[Shape], current: Candidate | None, applied: ClusterSpec | None) -> bool:
        """Whether these machines were made with no default checks. Learning of their GPUs later must add none."""
        if not (current and applied) or applied.ready or applied.ready_from == "nobody":
            return False
        existing = current.shapes.values()
        return all(any("replace" not in self.effects(old, new).values() for old in existing) for new in shapes)

    def _check_zones(self, spec: ClusterSpec) -> None:
        """Raises NotThisCloud unless they are all of one region."""
        region = spec.first_choice.region
        for zone in spec.network.zones:
            region = self.region_of(Resources(region=region, zone=zone))

    def _own_choices(self, group: Group, said: list[Diagnostic]) -> Group:
        """An alternative that names no cloud may still be meant for another."""
        own: list[Resources] = []
        refusals: list[Diagnostic] = []
        for choice in (choice for choice in group.choices if choice.cloud in (None, self.name)):
            try:
                self.region_of(choice)
                own.append(choice)
            except NotThisCloud as refusal:
                if choice.cloud:
                    raise
                refusals += refusal.diagnostics
        if not own:
            raise NotThisCloud(*dict.fromkeys(refusals))
        said += (note("An alternative is passed over", found.detail, at=found.field) for found in refusals)
        return replace(group, choices=tuple(own))

    def _options(self, group: Group, site: Site | None, current: Candidate | None) -> list[_Option]:
        """Never empty. For each choice and region there is the cheapest machine that fits."""
        choices = list(group.choices)
        if site:
            choices = [replace(choice, region=site.region) for choice in choices if self._allows(choice, site)]
            if not choices:
                raise _cannot_move("region or zone", ("resources", "region"))
        if current and (shape := current.shapes.get(group.name)) and (kept := self._kept(shape, choices, current.site)):
            return [kept]
        found: list[_Option] = []
        for choice in choices:
            cheapest: dict[str, Offer] = {}
            for offer in self.offers(choice):
                cheapest.setdefault(offer.region, offer)
            found += [(offer, choice) for offer in cheapest.values()]
        if not found:
            detail = f"No {self.title} machine{f' in {site}' if site else ''} meets this request."
            raise failure("Nothing fits", detail, self.nearest(choices[0]), at=("resources",))
        if not group.ordered:
            return sorted(found, key=lambda option: option[0].ceiling)
        share = max(1, MOST_PLACES // len(choices))  # so that the last choice is on the list too
        return [c for choice in choices for c in [option for option in found if option[1] is choice][:share]]

    def _allows(self, choice: Resources, site: Site) -> bool:
        return self.region_of(choice) in (None, site.region) and choice.zone in (None, site.zone)

    def _kept(self, shape: Shape, choices: list[Resources], site: Site) -> _Option | None:
        """The machine type stays for as long as it meets the spec, whatever has become cheaper."""
        machine = self.machine_of(shape)
        is_spot = bool(shape.attributes.get("use_spot"))
        for choice in sorted(choices, key=lambda choice: choice.use_spot != is_spot):
            if machine and offers.fits(machine, choice):
                prices = machine.spot_prices if choice.use_spot else machine.prices
                return Offer(machine, site.region, choice.use_spot, prices.get(site.region)), choice
            # It was chosen from another catalog, or on the spec's word, so only its name and GPUs can be compared.
            if machine is None or (choice.instance_type and not machine.prices):
                named = (choice.instance_type or shape.instance_type).lower() == shape.instance_type.lower()
                is_implied = choice.instance_type and not choice.accelerators and not self.attaches(shape)
                if named and (is_implied or choice.accelerators == shape.accelerators):
                    stand_in = MachineType(shape.instance_type, dict(shape.accelerators), 0, 0, {})
                    return Offer(stand_in, site.region, choice.use_spot, None), choice
        return None

    def attaches(self, shape: Shape) -> bool:
        """Whether its accelerators are added to the machine type, rather than part of it."""
        return False

    def _diagnostics_on(
        self, spec: ClusterSpec, groups: list[Group], candidates: list[Candidate], current: Candidate | None
    ) -> Iterator[Diagnostic]:
        for choice in (choice for group in groups for choice in group.choices):
            yield from (*self.diagnostics(spec, choice), *spec_checks.on_choice(choice))
        for group, shape in candidates[0].shapes.items():
            before = current.shapes.get(group) if current else None
            instead = () if self.machine_of(shape) else self.catalog.types
            yield from spec_checks.on_shape(shape, before, candidates[0].site.region, instead)
            yield from spec_checks.on_gpus(shape, lacks_driver=self.lacks_driver(shape))
        yield from spec_checks.on_network(spec, is_new=not current)
        if wanted := spec.autostop:
            for shape in (shape for candidate in candidates for shape in candidate.shapes.values()):
                can_power_off, can_stop = bool(self.power_off_command(shape)), self.capabilities(shape).can_stop
                yield from spec_checks.on_autostop(wanted, shape, can_power_off=can_power_off, can_stop=can_stop)


def require_form(
    values: Iterable[str | None], pattern: str, kind: str, example: str, key: str, section: str = "resources"
) -> None:
    if odd := next((value for value in values if value and not re.fullmatch(pattern, value)), None):
        raise NotThisCloud(
            error("Invalid value", f'"{odd}" is not {kind}.', f"Write it like {example}", at=(section, key))
        )


def wants_ml_image(wanted: Resources, current: Shape | None, ml_image: str) -> bool:
    """A machine keeps whichever default image it has: a first container is no reason to replace it."""
    image = current.attributes.get("image", "") if current else ""
    return image == ml_image if image.startswith("default ") else wanted.wants_ml_image


def keeps_plain_image(current: Shape | None, instance_type: str, plain_image: str) -> bool:
    """Whether the machine was made before its type was known to have GPUs. A driver is no reason to replace it."""
    return bool(current and current.instance_type == instance_type and current.attributes.get("image") == plain_image)


def _is_within(site: Site, network: Network) -> bool:
    project = site.pins.get("project", network.project)
    return network.project in (None, project) and (not network.zones or site.zone in (None, *network.zones))


def _cost(spec: ClusterSpec, candidate: Candidate) -> tuple[int, float]:
    """Of the whole cluster. A region that prices fewer of its machines may not have them, and so comes later."""
    costs = [(candidate.shapes[group.name].hourly_cost, group.count) for group in spec.groups]
    return sum(cost is None for cost, _ in costs), sum((cost or 0) * count for cost, count in costs)


def _hosts(candidate: Candidate) -> list[int]:
    return [shape.hosts for shape in candidate.shapes.values()]


def _cannot_move(what: str, at: tuple[str, ...]) -> MusterError:
    fix = "Destroy it first, or apply this under another name with -c."
    return failure("A cluster cannot move", f"The spec asks for another {what} than its machines are in.", fix, at=at)
