"""A step fails half-way, and the plugin records the wanted state beside its error."""

import pytest

pytestmark = pytest.mark.slow

THROTTLED = (503, "RequestLimitExceeded", "Request limit exceeded.")
OFFICE = "203.0.113.0/24"
SDK_TRIES = 3


def ssh_sources(aws):
    ours = [{"Name": "tag:muster:cluster", "Values": ["train"]}]
    (group,) = aws.client("ec2").describe_security_groups(Filters=ours)["SecurityGroups"]
    rules = (rule for rule in group["IpPermissions"] if rule.get("FromPort") == 22)
    return {block["CidrIp"] for rule in rules for block in rule["IpRanges"]}


def test_a_half_made_machine_is_made_anew_and_half_made_changes_are_finished(lab, aws):
    aws.fail("DescribeInstanceAttribute", *THROTTLED, times=SDK_TRIES)
    aws.spec({"instance_type": "m6i.large"}, setup="echo once >> ~/kept")
    lab.apply()
    (instance,) = aws.alive()
    assert sorted(found.state for found in aws.instances()) == ["running", "terminated"]

    # The firewall's update fails at its start. The machine's fails when it is stopped, and then when it has its type.
    aws.fail("RevokeSecurityGroupIngress", *THROTTLED, times=SDK_TRIES)
    aws.fail("ModifyInstanceAttribute", *THROTTLED, times=SDK_TRIES)
    aws.fail("StartInstances", *THROTTLED, times=SDK_TRIES)
    aws.spec({"instance_type": "m6i.xlarge"}, {"ssh_from": OFFICE}, setup="echo once >> ~/kept")
    assert lab.apply().err.count("trying again") == 3
    assert (ssh_sources(aws), instance.instance_type, instance.state) == ({OFFICE}, "m6i.xlarge", "running")
    assert (aws.alive(), lab.shell("cat ~/kept").out, lab.planned("--refresh")) == ([instance], "once\n", {})
