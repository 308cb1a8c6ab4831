"""Statuses that the rig cannot bring about, written after Kubernetes' own source."""

import pytest

from muster.stacks.kubernetes import pod_status

pytestmark = pytest.mark.unit
FETCH = [{"name": "fetch", "state": {"terminated": {"exitCode": 3}}}]
GOING = {"deletionTimestamp": "2027-01-01T00:00:00Z"}


def pod(state=None, metadata=None, **status):
    containers = [{"name": "node", "state": state or {"running": {}}}]
    spec = {"nodeName": "a", "containers": [{"image": "app"}]}
    return {"metadata": metadata or {}, "spec": spec, "status": {"containerStatuses": containers, **status}}


def disrupted(reason):
    return [{"type": "DisruptionTarget", "status": "True", "reason": reason, "message": "for another"}]


def ended(code, **details):
    return {"terminated": {"exitCode": code, **details}}


def pulling(reason, message):
    return pod({"waiting": {"reason": reason, "message": message}})


@pytest.mark.parametrize(
    ("found", "fault", "said"),
    [
        (pod(ended(137, reason="OOMKilled"), phase="Failed"), "killed for lack of memory", "OOMKilled"),
        (pod(metadata=GOING, conditions=disrupted("PreemptionByScheduler")), "preempted", "for another"),
        (pod(ended(143), phase="Failed", reason="Evicted", message="Low on memory."), "evicted", "Low on memory."),
        (pod(ended(143), phase="Failed", reason="DeadlineExceeded"), "ended", "DeadlineExceeded"),
        (pod(ended(1, message="exec /bin/bash: exec format error")), "unable to start", "another kind of processor"),
        (pod({"waiting": {}}, phase="Failed", initContainerStatuses=FETCH), "unable to start", "fetch exited 3"),
        (pulling("ImagePullBackOff", "Back-off: ErrImagePull: app: not found"), "unable to start", "not found"),
    ],
)
def test_a_loss_is_named(found, fault, said):
    loss = pod_status.loss_of(found)
    assert loss.fault == fault and said in loss.cause


@pytest.mark.parametrize(
    "found",
    [
        pod(conditions=disrupted("EvictionByEvictionAPI")),
        pulling("CreateContainerError", "context deadline exceeded"),
        pulling("ErrImagePull", "pull QPS exceeded"),
        pulling("ErrImagePull", "unexpected status: 503 Service Unavailable"),
        pulling("ImagePullBackOff", 'Back-off pulling image "app"'),
    ],
)
def test_what_may_pass_costs_no_pod(found):
    assert pod_status.loss_of(found) is None
