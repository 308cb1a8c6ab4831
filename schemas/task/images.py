"""Reads `resources.image_id`: a machine's image, a container's, or both."""

import re

from muster.schemas.diagnostics import Diagnostic, error, no_effect, warning
from muster.schemas.document import Field
from muster.schemas.spec import Container

_PREFIX = "docker:"
_REFERENCE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]*")
_Wanted = tuple[str | None, Field]


def read_images(field: Field, cloud: str | None, problems: list[Diagnostic]) -> tuple[dict[str, str], list[_Wanted]]:
    """Returns the machine's images by region, and the container that each region wants, if any."""
    machines: dict[str, str] = {}
    containers: list[_Wanted] = []
    regions = field.entries() if isinstance(field.value, dict) else {"*": field}
    everywhere = regions.pop("docker", None)
    for image in (everywhere, *regions.values()) if everywhere else regions.values():
        if image is everywhere or _is_container(image, cloud):
            containers.append((_reference(image, problems), image))
        elif not everywhere:
            containers.append((None, image))
    for region, image in regions.items():
        if image.text.startswith("skypilot:"):
            detail = f"{image.text} is one of SkyPilot's own, so the default image is used."
            problems.append(warning("Image replaced", detail, at=image.path))
        elif image and not _is_container(image, cloud):
            machines[region] = image.text
    return machines, containers


def one_container(wanted: list[_Wanted], run_options: Field, problems: list[Diagnostic]) -> Container | None:
    """Returns the cluster's container, which must be the same in every alternative and region."""
    named = [(image, field) for image, field in wanted if image]
    if not named:
        if run_options:
            detail = "There is no container: resources.image_id names no docker: image."
            problems.append(no_effect(detail, at=run_options.path))
        return None
    image, field = named[0]
    if others := [other for other, _ in wanted if other != image]:
        detail = f"One alternative runs in {image}, and another in {others[0] or 'no container'}."
        problems.append(error("Different containers", detail, "Give them all the same docker: image.", at=field.path))
    return Container(image, run_options=tuple(option.text for option in run_options.items()))


def _is_container(image: Field, cloud: str | None) -> bool:
    """Whether the image is a container's. Kubernetes has no other kind, so its files may omit the prefix."""
    is_bare = cloud in ("kubernetes", "k8s") and bool(image) and not image.text.startswith("skypilot:")
    return is_bare or image.text.startswith(_PREFIX)


def _reference(image: Field, problems: list[Diagnostic]) -> str:
    reference = image.text.removeprefix(_PREFIX).strip()
    if not _REFERENCE.fullmatch(reference):
        detail = f'"{reference}" cannot name an image.'
        if "$" in reference:
            detail += " Variables are not filled in resources."
        problems.append(error("Invalid value", detail, "Write it like docker:ubuntu:24.04", at=image.path))
    return reference
