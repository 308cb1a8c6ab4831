"""Opens the GCP provisioner. This loads without the `gcp` extra, so that it can say how to install it."""

from muster.stacks.errors import require_extra
from muster.stacks.provider import Provisioner


def open_provisioner() -> Provisioner:
    require_extra("gcp", "pulumi_gcp", "requests", "google", "google.auth")
    from muster.stacks.gcp.compute_backend import GcpProvisioner

    return GcpProvisioner()
