"""A call takes effect and its answer never arrives, so the SDK sends it again."""

import pytest

from tests.support.faults.trial_size import sized

pytestmark = pytest.mark.slow

# Few enough in a row that the apply's own tries suffice, even if each failure takes a try of its own.
CREATES = [
    "ImportKeyPair CreatePlacementGroup CreateRole RunInstances PUT",
    "CreateVpc CreateSecurityGroup CreateSubnet AddRoleToInstanceProfile PutRolePolicy",
    "CreateInternetGateway AttachInternetGateway CreateRouteTable AssociateRouteTable",
    "CreateInstanceProfile CreateRoute RevokeSecurityGroupEgress AuthorizeSecurityGroupIngress",
]
DELETES = (
    "TerminateInstances DisassociateRouteTable RemoveRoleFromInstanceProfile DeleteInstanceProfile DeleteRouteTable "
    "DeleteRolePolicy DetachInternetGateway DeleteInternetGateway DeleteSubnet DeleteSecurityGroup "
    "DeletePlacementGroup DeleteVpc DeleteKeyPair DeleteRole DELETE"
)


@pytest.mark.parametrize("creates", sized(CREATES[:2], CREATES), ids=lambda actions: actions.split()[0])
def test_apply_and_destroy_succeed_and_leave_nothing(lab, aws, creates):
    began = aws.inventory()
    mounts = {"/ckpt": {"name": "checkpoints", "persistent": False}}
    aws.spec({"instance_type": "c5.large"}, {"create": True}, num_nodes=2, file_mounts=mounts, run="echo up")
    aws.answers_to_lose |= set(creates.split())
    assert lab.apply().by_rank() == {0: ["up"], 1: ["up"]}
    assert not aws.answers_to_lose and len(aws.instances()) == 2
    lab.run("drift")

    aws.answers_to_lose |= set(DELETES.split())
    lab.run("destroy", "train", "-y")
    assert not aws.answers_to_lose and aws.inventory() == began
