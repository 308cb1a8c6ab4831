"""GCP's heavy half. It loads without the `gcp` extra, so that it can say how to install it."""

from muster.stacks.errors import require_extra
from muster.stacks.provider import Backend


def open_provisioner() -> Backend:
    require_extra("gcp", "pulumi_gcp", "requests", "google", "google.auth")
    from muster.stacks.gcp.compute_backend import GcpBackend

    return GcpBackend()
