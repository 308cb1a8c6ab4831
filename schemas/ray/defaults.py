"""The defaults for the top-level keys that a Ray file leaves out. Nothing is merged below the top level."""

import functools
import json
from typing import Any

from msgspec import Struct

from muster.schemas.document import Field
from muster.schemas.yaml_reader import read_yaml

_IMAGE = "projects/deeplearning-platform-release/global/images/family/common-cpu"
_GCP_MACHINE = {
    "machineType": "n1-standard-2",
    "disks": [{"initializeParams": {"diskSizeGb": 50, "sourceImage": _IMAGE}}],
}
_NODE_TYPES: dict[str, dict[str, Any]] = {
    "aws": {
        "ray.head.default": {"node_config": {"InstanceType": "m5.large"}},
        "ray.worker.default": {
            "node_config": {"InstanceType": "m5.large", "InstanceMarketOptions": {"MarketType": "spot"}}
        },
    },
    "gcp": {
        "ray_head_default": {"node_config": _GCP_MACHINE, "resources": {"CPU": 2}},
        "ray_worker_small": {
            "node_config": _GCP_MACHINE | {"scheduling": {"preemptible": True}},
            "resources": {"CPU": 2},
        },
    },
}
_ANY_NODE_TYPES: dict[str, Any] = {"ray.head.default": {"node_config": {}}, "ray.worker.default": {"node_config": {}}}


class RayFile(Struct, dict=True):
    """A file's top-level keys, over the defaults of its provider."""

    written: Field
    provider: str
    cloud: str  # where it runs, which --cloud may have changed

    def __getitem__(self, key: str) -> Field:
        return self.written[key] if self.has(key) else self.defaults[key]

    def has(self, key: str) -> bool:
        """Whether the file sets the key. A list of commands that are all commented out is set, and empty."""
        return bool(self.written[key]) or (key.endswith("_commands") and key in self.written.entries())

    @property
    def is_on_other_cloud(self) -> bool:
        return self.cloud != ("ssh" if self.provider == "local" else self.provider)

    @functools.cached_property
    def defaults(self) -> Field:
        # Local nodes share one machine's ports, and static hosts have no firewall of ours in front of a dashboard.
        is_rented = self.cloud not in ("local", "ssh")
        port = " --object-manager-port=8076" if is_rented else ""
        dashboard = " --dashboard-host=0.0.0.0" if is_rented else ""
        keys: dict[str, Any] = {
            "head_start_ray_commands": ["ray stop", f"ray start --head --port=6379{port}{dashboard}"],
            "worker_start_ray_commands": ["ray stop", f'ray start --address="$RAY_HEAD_IP:6379"{port}'],
        }
        if self.provider != "local":
            types = _NODE_TYPES.get(self.provider, _ANY_NODE_TYPES)
            keys |= {"available_node_types": types, "head_node_type": next(iter(types)), "max_workers": 2}
            keys["auth"] = {"ssh_user": "ubuntu"}
            keys["setup_commands"] = ["command -v ray >/dev/null || pip install 'ray[default]'"]
        (document,), _ = read_yaml("", json.dumps(keys).encode())
        return Field(document, (), document.data)
