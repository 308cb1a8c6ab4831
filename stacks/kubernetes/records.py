"""Where a pod records how its jobs ended, with no rights of its own.

The lines go in its termination message, which lasts as long as the pod's object does. An eviction deletes that, so a
probe also repeats them. The kubelet makes an event of what a failing probe prints, and events outlast their pod.
"""

import functools
from pathlib import Path

from muster.stacks import records
from muster.stacks.kubernetes.names import Manifest

RECORD_COMMAND = f"{records.PRINT} >>/dev/termination-log"
_NEVER = 2**31 - 1  # failures, after which the kubelet would end the container


@functools.cache
def _script() -> str:
    return Path(__file__).with_name("announce.sh").read_text(encoding="utf-8")


def with_probe(pod: Manifest) -> Manifest:
    """Adds the probe to the node's container, unless pod_config gave that a liveness probe."""
    command = ["bash", "-pc", _script().replace("$", "$$")]  # or Kubernetes would fill in `$(NAME)`
    probe = {"exec": {"command": command}, "periodSeconds": 10, "timeoutSeconds": 30, "failureThreshold": _NEVER}
    node, *others = pod["spec"]["containers"]
    return pod | {"spec": pod["spec"] | {"containers": [{"livenessProbe": probe} | node, *others]}}
