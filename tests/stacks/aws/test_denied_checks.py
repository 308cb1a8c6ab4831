"""A check that the caller may not make fails no apply."""

import pytest

from muster.stacks import registry
from muster.stacks.errors import CloudError
from muster.stacks.pulumi.verification import Verification
from tests.support.model import plan_for, state_after
from tests.support.operations import operation_for

MACHINE = {"resources": {"region": "us-east-1", "instance_type": "m6i.large"}}


def test_the_firewall_is_checked_without_the_right_to_read_routes(lab, aws, monkeypatch):
    for name, value in lab.env.items():
        monkeypatch.setenv(name, value)
    aws.fail("DescribeSubnets", 403, "UnauthorizedOperation")
    aws.fail("DescribeRouteTables", 403, "UnauthorizedOperation")
    cloud = registry.open_catalog("aws")
    state = state_after(MACHINE, {}, cloud=cloud)
    plan = plan_for(MACHINE | {"network": {"ssh_from": "203.0.113.0/24"}}, {}, state, cloud)
    with operation_for(lab.root / "store", plan, state) as operation:
        operation.pause = lambda seconds: None
        verification = Verification(registry.open_provisioner("aws"), operation, operation.record())
        with pytest.raises(CloudError) as raised:
            verification.check(operation.planned, plan.resources)
    (found,) = raised.value.diagnostics
    assert "no such rule in place of tcp 22 from 203.0.113.0/24" in found.detail
