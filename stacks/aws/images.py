"""Finds and checks a machine's AMI."""

from collections.abc import Callable

from muster.schemas.diagnostics import Diagnostic, error, failure, listed, warning
from muster.stacks.aws import shapes
from muster.stacks.aws.session import Session
from muster.stacks.errors import CloudError
from muster.stacks.machines import Shape
from muster.stacks.pricing.defaults import PLAIN_IMAGE

_CANONICAL = "099720109477"
_DEFAULT_IMAGES = {
    (shapes.GPU_IMAGE, "x86_64"): ("amazon", "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *"),
    (shapes.GPU_IMAGE, "arm64"): ("amazon", "Deep Learning ARM64 Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *"),
    (PLAIN_IMAGE, "x86_64"): (_CANONICAL, "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-*"),
    (PLAIN_IMAGE, "arm64"): (_CANONICAL, "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-arm64-server-*"),
}


def image_pin(shape: Shape) -> str:
    return f"image/{shape.attributes['image']}/{shape.attributes['architecture']}"


def find_image(session: Session, shape: Shape, pinned: str | None, warn: Callable[[Diagnostic], None]) -> str:
    """Returns the id of the pinned AMI, or else of the newest that the shape asks for."""
    wanted, architecture = shape.attributes["image"], shape.attributes["architecture"]
    key = (pinned or wanted, architecture)
    if key not in session.images:
        if key in _DEFAULT_IMAGES:
            owner, name = _DEFAULT_IMAGES[key]
            session.images[key] = session.describe("Images", {"name": name, "state": "available"}, Owners=[owner])
        else:
            session.images[key] = session.describe("Images", {"image-id": pinned or wanted}, IncludeDeprecated=True)
    image = max(session.images[key], key=lambda image: (image["CreationDate"], image["Name"]), default=None)
    if image is None:
        detail = f"{session.region} has no image {pinned or wanted}."
        raise CloudError("quota", error("No such image", detail, "Set resources.image_id to one of that region."))
    if image["Architecture"] != architecture:
        detail = f"{image['ImageId']} is for {image['Architecture']}, and {shape.instance_type} is {architecture}."
        raise failure("Wrong architecture", detail, "Change the image or the machine type.")
    disks = {disk["DeviceName"]: disk.get("Ebs", {}) for disk in image.get("BlockDeviceMappings", ())}
    minimum = disks.pop(image.get("RootDeviceName"), {}).get("VolumeSize", 0)
    if shape.disk_size < minimum:
        detail = f"{image['ImageId']} needs a disk of {minimum} GB, and disk_size is {shape.disk_size}."
        raise failure("Disk too small", detail, f"Set resources.disk_size to {minimum} or more.")
    if retained := [device for device, disk in disks.items() if disk.get("DeleteOnTermination") is False]:
        detail = f"{image['ImageId']} gives each machine {listed(retained)}, which will outlive it, and bill."
        warn(warning("Disks will be left", detail, "Register the image with DeleteOnTermination."))
    return str(image["ImageId"])
