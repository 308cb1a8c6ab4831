"""The deviations that several clouds can show, in the same words."""

from collections.abc import Iterator, Mapping

from muster.schemas.diagnostics import listed
from muster.stacks.machines import Blueprint, Deviation, WantedMachine


def machine_deviations(
    machine: WantedMachine,
    *,
    instance_type: str,
    disk_size: int,
    labels: tuple[Mapping[str, str], Mapping[str, str]],
    groups: tuple[set[str], set[str]],
) -> Iterator[Deviation]:
    """Compares one machine. Each pair is what is wanted and what is there. Labels that others add are no drift."""
    key, shape = machine.key, machine.shape
    if instance_type != shape.instance_type:
        yield Deviation(key, "resized", shape.instance_type, instance_type, instance_type)
    if disk_size > (wanted := shape.attributes.get("disk_size", disk_size)):
        advice = f"A disk cannot shrink, so set disk_size to {disk_size}."
        yield Deviation(key, "resized", f"a disk of {wanted} GB", f"a disk of {disk_size} GB", advice=advice)
    elif 0 < disk_size < wanted:  # 0 if the cloud did not say
        advice = f"To grow it, set disk_size to more than {wanted}."
        yield Deviation(key, "resized", f"a disk of {wanted} GB", f"a disk of {disk_size} GB", advice=advice)
    yield from tag_deviations(key, *labels)
    if groups[0] != groups[1]:
        yield Deviation(key, "regrouped", listed(sorted(groups[0])), listed(sorted(groups[1])) or "none")


def tag_deviations(subject: str, wanted: Mapping[str, str], live: Mapping[str, str]) -> Iterator[Deviation]:
    if wrong := [name for name, value in wanted.items() if live.get(name) != value]:
        expected, actual = (listed(f"{n}={of[n]}" if n in of else f"no {n}" for n in wrong) for of in (wanted, live))
        yield Deviation(subject, "retagged", expected, actual)


def rule_deviations(wanted: set[str], live: set[str]) -> Iterator[Deviation]:
    yield from (Deviation("firewall", "rule_added", "no such rule", rule) for rule in sorted(live - wanted))
    yield from (Deviation("firewall", "rule_removed", rule, "no such rule") for rule in sorted(wanted - live))


def route_gone(actual: str, *, is_ours: bool) -> Deviation:
    advice = "" if is_ours else "muster did not make that route, so put it back by hand."
    return Deviation("network", "route_gone", "a route to the internet", actual, advice=advice)


def bucket_gone(blueprint: Blueprint, name: str) -> Deviation:
    is_managed = any(resource.name == f"bucket[{name}]" for resource in blueprint.resources)
    advice = "" if is_managed else "muster did not make it, so restore it or change the spec."
    return Deviation(f"bucket[{name}]", "bucket_gone", "a bucket", "there is none", name, advice=advice)
