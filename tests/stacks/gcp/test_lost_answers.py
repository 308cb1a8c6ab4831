"""A call takes effect and its answer never arrives, so the provider sends it again."""

import pytest

from tests.support.faults.trial_size import sized

pytestmark = pytest.mark.slow

TPU = {"accelerators": "tpu-v2-8", "accelerator_args": {"runtime_version": "tpu-vm-base"}}
# Each loss costs the command one of its tries, so a case has only a few.
LOSSES = [
    pytest.param({}, ["compute.instances", "storage.buckets"], id="instance"),
    pytest.param({}, ["compute.networks", "compute.firewalls"], id="network"),
    pytest.param(TPU, ["iam.projects.serviceAccounts", "tpu.projects.locations.nodes"], id="tpu"),
]


@pytest.mark.parametrize(("resources", "kinds"), sized(LOSSES[:1], LOSSES))
def test_apply_and_destroy_succeed_and_leave_nothing(lab, gcp, resources, kinds):
    began = gcp.inventory()
    mounts = {"/ckpt": {"name": "checkpoints", "persistent": False}}
    gcp.spec(resources, {"create": True}, file_mounts=mounts, run="echo up")
    gcp.answers_to_lose |= {f"{kind}.{'create' if '.projects.' in kind else 'insert'}" for kind in kinds}
    gcp.answers_to_lose.add("storage.buckets.setIamPolicy")
    assert lab.apply().by_rank() == {0: ["up"]}
    assert not gcp.answers_to_lose and len(gcp.instances() + gcp.tpus()) == 1
    lab.run("drift")

    gcp.answers_to_lose |= {"storage.buckets.setIamPolicy", *(f"{kind}.delete" for kind in kinds)}
    lab.run("destroy", "train", "-y")
    assert not gcp.answers_to_lose and gcp.inventory() == began
