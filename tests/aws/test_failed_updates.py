"""A step fails half-way, and the plugin records the wanted state beside its error."""

import pytest

pytestmark = pytest.mark.slow

THROTTLED = (503, "RequestLimitExceeded", "Request limit exceeded.")
OFFICE, HOME, BY_HAND = "203.0.113.0/24", "198.51.100.0/24", "192.0.2.0/24"
SDK_TRIES = 3


def own_group(aws):
    ours = [{"Name": "tag:muster:cluster", "Values": ["train"]}]
    (group,) = aws.client("ec2").describe_security_groups(Filters=ours)["SecurityGroups"]
    return group


def sources(aws, port):
    rules = (rule for rule in own_group(aws)["IpPermissions"] if rule.get("FromPort") == port)
    return {block["CidrIp"] for rule in rules for block in rule["IpRanges"]}


def test_a_half_made_machine_is_made_anew_and_half_made_changes_are_finished(lab, aws):
    aws.fail("DescribeInstanceAttribute", *THROTTLED, times=SDK_TRIES)
    aws.fail("AuthorizeSecurityGroupEgress", *THROTTLED, times=SDK_TRIES)
    aws.spec({"instance_type": "m6i.large"}, setup="echo once >> ~/kept")
    lab.apply()
    (instance,) = aws.alive()
    assert sorted(found.state for found in aws.instances()) == ["running", "terminated"]
    assert own_group(aws)["IpPermissionsEgress"]

    # The firewall's update fails at its start. The machine's fails when it is stopped, and then when it has its type.
    aws.fail("RevokeSecurityGroupIngress", *THROTTLED, times=SDK_TRIES)
    aws.fail("ModifyInstanceAttribute", *THROTTLED, times=SDK_TRIES)
    aws.fail("StartInstances", *THROTTLED, times=SDK_TRIES)
    aws.spec({"instance_type": "m6i.xlarge"}, {"ssh_from": OFFICE}, setup="echo once >> ~/kept")
    assert lab.apply().err.count("trying again") == 3
    assert (sources(aws, 22), instance.instance_type, instance.state) == ({OFFICE}, "m6i.xlarge", "running")
    assert (aws.alive(), lab.shell("cat ~/kept").out, lab.planned("--refresh")) == ([instance], "once\n", {})

    # AWS says yes and does nothing. A rule that someone else added is no business of this apply.
    ec2, group = aws.client("ec2"), own_group(aws)["GroupId"]
    ec2.authorize_security_group_ingress(GroupId=group, IpProtocol="tcp", FromPort=80, ToPort=80, CidrIp=BY_HAND)
    aws.gaps.RevokeSecurityGroupIngress = lambda form, region: {"return": "true"}
    aws.spec({"instance_type": "m6i.xlarge"}, {"ssh_from": HOME}, setup="echo once >> ~/kept")
    said = lab.apply(code=1).err
    assert "A planned change did not happen" in said and OFFICE in said and BY_HAND not in said
    del aws.gaps.RevokeSecurityGroupIngress
    lab.apply()
    assert (sources(aws, 22), aws.alive()) == ({HOME}, [instance])
