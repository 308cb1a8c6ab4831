"""A step fails half-way, and the plugin records the wanted state beside its error."""

import pytest

from tests.support.lab import eventually, read_until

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

    # The firewall's update fails, and its retry works. The machine's fails once it is stopped, and muster is killed.
    aws.fail("RevokeSecurityGroupIngress", *THROTTLED, times=SDK_TRIES)
    aws.fail("ModifyInstanceAttribute", *THROTTLED)
    aws.spec({"instance_type": "m6i.xlarge"}, {"ssh_from": OFFICE}, setup="echo once >> ~/kept")
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "trying again", times=2, stream="stderr")
    applying.kill()
    lab.finish(applying, code=None)
    eventually(lambda: not lab.client_processes())
    assert (ssh_sources(aws), instance.instance_type) == ({OFFICE}, "m6i.large")

    # The next apply meets that error in the checkpoint, and fails too, once the machine has its type.
    aws.faults.clear()
    aws.fail("StartInstances", *THROTTLED, times=SDK_TRIES)
    assert "trying again" in lab.apply().err
    assert (ssh_sources(aws), instance.instance_type, instance.state) == ({OFFICE}, "m6i.xlarge", "running")
    assert (aws.alive(), lab.shell("cat ~/kept").out, lab.planned("--refresh")) == ([instance], "once\n", {})
