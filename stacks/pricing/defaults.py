"""The default disk and image. An existing machine keeps what it has, so that a new default never replaces it."""

from muster.schemas.spec import Resources
from muster.stacks.machines import Shape

PLAIN_IMAGE = "default (Ubuntu)"
_DISK_GB = 256


def disk_size(wanted: Resources, current: Shape | None) -> int:
    return wanted.disk_size or (current.attributes.get("disk_size", _DISK_GB) if current else _DISK_GB)


def image(wanted: Resources, region: str, current: Shape | None, gpu_image: str, *, needs_driver: bool) -> str:
    """Returns the spec's image, or else a default. A first container does not change a machine's default image."""
    existing = current.attributes.get("image", "") if current else ""
    wants_ml_image = existing == gpu_image if existing.startswith("default ") else wanted.wants_ml_image
    default = gpu_image if needs_driver or wants_ml_image else PLAIN_IMAGE
    return wanted.images.get(region) or wanted.images.get("*") or default


def keeps_plain_image(current: Shape | None, instance_type: str) -> bool:
    """Whether the machine was made before its type was known to have GPUs. A driver is no reason to replace it."""
    return bool(current and current.instance_type == instance_type and current.attributes.get("image") == PLAIN_IMAGE)
