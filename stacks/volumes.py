"""What volumes are in a plan, on every cloud that has them."""

from collections.abc import Iterator
from typing import Any

from muster.schemas.spec import ClusterSpec, Volume
from muster.stacks.machines import Resource, Shape

_OWN = "(the cluster's own)"


def resource_name(volume: Volume) -> str:
    return f"volume[{volume.name or volume.target}]"


def volume_resources(spec: ClusterSpec) -> Iterator[Resource]:
    """Yields one resource for each volume, however often it is mounted."""
    for name, volume in {resource_name(volume): volume for volume in spec.volumes}.items():
        given: dict[str, Any] = {
            "name": volume.name,
            "size": volume.size,
            "storage_class": volume.storage_class,
            "access_mode": volume.access_mode,
            "namespace": volume.namespace,
            "labels": volume.labels,
            "lifetime": _lifetime(volume),
        }
        attributes = {key: value for key, value in given.items() if value}
        yield Resource("volume", name, attributes, on_delete="keep" if volume.name else "lose_data")


def _lifetime(volume: Volume) -> str:
    if not volume.name:
        return "deleted with the cluster"
    return "made if it is missing, and never deleted" if volume.size else "must exist, and is never deleted"


def is_adopted(volume: Resource) -> bool:
    return "size" not in volume.attributes


def mounts_attribute(spec: ClusterSpec) -> dict[str, str]:
    """Returns a machine's `volumes` attribute: what is mounted at each path."""
    return {v.target: f"{v.name}/{v.sub_path}".rstrip("/") if v.name else _OWN for v in spec.volumes}


def mounts_of(shape: Shape) -> Iterator[Volume]:
    """Reads that attribute back, with outer paths first."""
    for target, source in sorted(shape.attributes.get("volumes", {}).items()):
        name, _, sub_path = source.partition("/")
        yield Volume(target) if source == _OWN else Volume(target, name, sub_path=sub_path)
