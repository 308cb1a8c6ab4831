"""What clusters cost an hour. A price in state counts where this machine's catalog has none."""

import contextlib

from msgspec.structs import replace

from muster.engine.plan.model import ClusterPlan
from muster.engine.state.model import ClusterState, Machine, hourly_cost
from muster.schemas.diagnostics import MusterError
from muster.stacks import registry
from muster.stacks.machines import Shape, Site
from muster.stacks.provider import Candidate, Proposal


def cost_of(machines: tuple[Machine, ...], state: ClusterState) -> float | None:
    """For machines of a stored cluster. One that was applied with no price takes today's, if the catalog has it."""
    cost = _cost_at(machines, state.site, _stored_places(state))
    return _cost_at(machines, state.site, _places(state)) if cost is None else cost


def dearest(cluster: ClusterPlan, state: ClusterState | None) -> float | None:
    """What the cluster will cost in the dearest place where it may land."""
    if len(cluster.candidates) == 1:
        choices = [(cluster.machines, cluster.candidates[0].site)]
    else:
        choices = [(cluster.machines_at(candidate), candidate.site) for candidate in cluster.candidates]
    costs = [hourly_cost(machines) for machines, _ in choices]
    if None in costs and state:
        known = _places(state)
        costs = [_cost_at(machines, site, known) for machines, site in choices]
    return None if None in costs else max(cost or 0 for cost in costs)


def with_stored_prices(proposal: Proposal, state: ClusterState | None) -> Proposal:
    """Fills in the prices that the catalog lacks, so that a plan shows them and new machines keep them."""
    if state is None:
        return proposal
    known = _stored_places(state)
    candidates = tuple(
        replace(place, shapes={group: _priced(shape, place.site, known) for group, shape in place.shapes.items()})
        for place in proposal.candidates
    )
    diagnostics = proposal.diagnostics
    if all(shape.hourly_cost is not None for place in candidates for shape in place.shapes.values()):
        diagnostics = tuple(found for found in diagnostics if found.summary != "Cost unknown")
    return replace(proposal, candidates=candidates, diagnostics=diagnostics)


def _stored_places(state: ClusterState) -> list[Candidate]:
    return [Candidate(state.site, {machine.key: machine.shape for machine in state.machines}), *state.reviewed]


def _places(state: ClusterState) -> list[Candidate]:
    """With the prices in state, and then those in the catalog."""
    places = _stored_places(state)
    current = Candidate(state.site, {machine.group: machine.shape for machine in state.machines})
    with contextlib.suppress(MusterError):
        places += registry.open_catalog(state.cloud).propose(state.spec, current, state.spec).candidates
    return places


def _cost_at(machines: tuple[Machine, ...], site: Site, known: list[Candidate]) -> float | None:
    return hourly_cost(tuple(replace(machine, shape=_priced(machine.shape, site, known)) for machine in machines))


def _priced(shape: Shape, site: Site, known: list[Candidate]) -> Shape:
    """Takes the price of the same hardware in the same region. The disk, which may differ, keeps its own."""
    if shape.hourly_cost is not None:
        return shape
    for other in (other for place in known if place.site.region == site.region for other in place.shapes.values()):
        if other.hourly_cost is not None and _hardware(other) == _hardware(shape):
            without_disk = other.hourly_cost - (other.stopped_hourly_cost or 0)
            return replace(shape, hourly_cost=round(without_disk + (shape.stopped_hourly_cost or 0), 4))
    return shape


def _hardware(shape: Shape) -> tuple[object, ...]:
    return shape.instance_type, shape.accelerators, bool(shape.attributes.get("use_spot"))
