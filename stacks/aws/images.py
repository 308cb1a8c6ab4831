"""Finding a machine's image, once."""

from collections.abc import Callable
from typing import Any

from muster.schemas.diagnostics import Diagnostic, error, failure, listed, warning
from muster.stacks.aws import shapes
from muster.stacks.aws.session import Session, where
from muster.stacks.errors import CloudError
from muster.stacks.machines import Shape

_CANONICAL = "099720109477"
_DEFAULT_IMAGES = {
    (shapes.GPU_IMAGE, "x86_64"): ("amazon", "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *"),
    (shapes.GPU_IMAGE, "arm64"): ("amazon", "Deep Learning ARM64 Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) *"),
    (shapes.PLAIN_IMAGE, "x86_64"): (_CANONICAL, "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server-*"),
    (shapes.PLAIN_IMAGE, "arm64"): (_CANONICAL, "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-arm64-server-*"),
}


def image_pin(shape: Shape) -> str:
    return f"image/{shape.attributes['image']}/{shape.attributes['architecture']}"


def find_image(session: Session, shape: Shape, pinned: str | None, warn: Callable[[Diagnostic], None]) -> str:
    wanted, architecture = shape.attributes["image"], shape.attributes["architecture"]
    if default := None if pinned else _DEFAULT_IMAGES.get((wanted, architecture)):
        query: dict[str, Any] = {
            "Owners": [default[0]],
            "Filters": where({"name": default[1], "state": "available"}),
        }
    else:
        query = {"Filters": where({"image-id": pinned or wanted}), "IncludeDeprecated": True}
    key = repr(query)
    if key not in session.images:
        pages = session.ec2.get_paginator("describe_images").paginate(**query)
        session.images[key] = [image for page in pages for image in page["Images"]]
    image = max(session.images[key], key=lambda image: (image["CreationDate"], image["Name"]), default=None)
    if image is None:
        detail = f"{session.region} has no image {pinned or wanted}."
        raise CloudError("quota", error("No such image", detail, "Set resources.image_id to one of that region."))
    if image["Architecture"] != architecture:
        detail = f"{image['ImageId']} is for {image['Architecture']}, and {shape.instance_type} is {architecture}."
        raise failure("Wrong architecture", detail, "Change the image or the machine type.")
    disks = (disk for disk in image.get("BlockDeviceMappings", ()) if disk["DeviceName"] == image["RootDeviceName"])
    least = max((disk.get("Ebs", {}).get("VolumeSize", 0) for disk in disks), default=0)
    if shape.attributes["disk_size"] < least:
        detail = f"{image['ImageId']} needs a disk of {least} GB, and disk_size is {shape.attributes['disk_size']}."
        raise failure("Disk too small", detail, f"Set resources.disk_size to {least} or more.")
    if lasting := [
        disk["DeviceName"]
        for disk in image.get("BlockDeviceMappings", ())
        if disk["DeviceName"] != image["RootDeviceName"] and disk.get("Ebs", {}).get("DeleteOnTermination") is False
    ]:
        detail = f"{image['ImageId']} gives each machine {listed(lasting)}, which will outlive it, and bill."
        warn(warning("Disks will be left", detail, "Register the image with DeleteOnTermination."))
    return str(image["ImageId"])
