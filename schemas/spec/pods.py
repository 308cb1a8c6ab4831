"""What a spec asks of Kubernetes alone."""

from typing import Any

from muster.schemas.spec.value import Value

KUBERNETES = "kubernetes"


class PodSettings(Value, frozen=True):
    pod_config: dict[str, Any] = {}  # part of a pod's manifest
    labels: dict[str, str] = {}  # these two go on every object
    annotations: dict[str, str] = {}
    provision_timeout: int | None = None  # seconds; a negative one never ends
    queue: str | None = None  # Kueue's
    service_account: str | None = None
    limit_factor: float | None = None  # the limits of CPU and memory, as a multiple of the requests
    has_load_balancer: bool = False
    gpu_prices: dict[str, float] = {}  # US dollars an hour
    unused_options: tuple[str, ...] = ()  # a container's run options, which a pod cannot take
