"""Describes to a provisioner what a cluster should have."""

from collections.abc import Sequence

from msgspec.structs import replace

from muster.engine.state.model import ClusterState, Machine
from muster.stacks.machines import Blueprint, Deviation, Resource, Shape, WantedMachine


def blueprint_of(
    state: ClusterState,
    machines: Sequence[Machine | WantedMachine],
    resources: tuple[Resource, ...],
    deviations: Sequence[Deviation] = (),
    public_key: str = "",
) -> Blueprint:
    """Returns the blueprint that takes `state` to these machines and resources, and repairs these deviations."""
    live = {m.key: (m.power, live_shape(state.name, m, deviations)) for m in state.machines if m.id}

    def wanted(machine: Machine | WantedMachine) -> WantedMachine:
        power, shape = live.get(machine.key, (None, None))
        return WantedMachine(machine.key, machine.shape, machine.power, power, shape, machine.id, machine.fault)

    buckets = tuple(sorted({bucket.name for bucket in state.spec.own_buckets}))
    keys = {machine.address(state.name): machine.key for machine in state.machines}
    repairs = frozenset(keys.get(off.subject, off.subject.removeprefix(f"{state.name}.")) for off in deviations)
    return Blueprint(
        state.identity, tuple(map(wanted, machines)), resources, public_key, buckets, repairs, state.spec.buckets
    )


def wanted_machines(machines: Sequence[Machine]) -> tuple[WantedMachine, ...]:
    return tuple(WantedMachine(m.key, m.shape, m.power, id=m.id, fault=m.fault) for m in machines)


def live_shape(cluster: str, machine: Machine, deviations: Sequence[Deviation]) -> Shape:
    """Returns the machine's shape, with the instance type that someone has resized it to."""
    resized = (off.value for off in deviations if off.kind == "resized" and off.subject == machine.address(cluster))
    return replace(machine.shape, instance_type=next(resized, None) or machine.shape.instance_type)
