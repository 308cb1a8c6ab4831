"""Whole applies, through the real Pulumi engine and Terraform's AWS provider."""

import json

import pytest

from tests.support.aws.emulator import OTHER_ACCOUNTS_KEY
from tests.support.aws.gaps import GPU_NAME, image
from tests.support.lab import eventually
from tests.support.life_cycle import live_whole_life

pytestmark = pytest.mark.slow


def test_four_gpu_nodes_from_plan_to_destroy_leave_the_account_as_it_began(lab, aws):
    began, ec2 = aws.inventory(), aws.client("ec2")
    aws.spec({"accelerators": "A10G:1", "ports": 6006, "labels": {"team": "vision"}}, {"ssh_from": "203.0.113.0/24"})

    def check_what_was_made():
        for call in aws.called("RunInstances"):
            form = call.form
            assert (form["InstanceType"], form["ImageId"]) == ("g5.xlarge", "ami-00000000000000002")
            assert (form["MetadataOptions.HttpTokens"], form["BlockDeviceMapping.1.Ebs.Encrypted"]) == (
                "required",
                "true",
            )
            assert form["Placement.GroupName"] == form["IamInstanceProfile.Name"] == form["KeyName"]
            assert {"team", "muster:lineage"} <= set(form.values())
        assert len({instance.availability_zone for instance in aws.alive()}) == 1
        (group,) = ec2.describe_security_groups(Filters=[{"Name": "tag:muster:cluster", "Values": ["train"]}])[
            "SecurityGroups"
        ]
        rules = {(rule.get("FromPort"), *(r["CidrIp"] for r in rule["IpRanges"])) for rule in group["IpPermissions"]}
        assert {rule for rule in rules if len(rule) > 1} == {(22, "203.0.113.0/24"), (6006, "0.0.0.0/0")}
        (role,) = aws.client("iam").list_roles()["Roles"]
        policy = aws.client("iam").get_role_policy(RoleName=role["RoleName"], PolicyName="buckets")["PolicyDocument"]
        assert {arn for part in policy["Statement"] for arn in part["Resource"]} == {
            "arn:aws:s3:::data",
            "arn:aws:s3:::data/*",
        }
        assert "AWS_" not in lab.shell("env; cat ~/.aws/* 2>/dev/null; true").out
        assert "Wrong AWS account" in lab.apply(env={"AWS_ACCESS_KEY_ID": OTHER_ACCOUNTS_KEY}, code=1).err
        aws.gaps.images.append(image(9, "amazon", GPU_NAME + "20261201", date="2026-12-01"))

    live_whole_life(lab, "data", check_what_was_made)
    assert [call.form["ImageId"] for call in aws.launches()] == ["ami-00000000000000002"] * 5
    assert aws.inventory() == began


def test_two_states_with_one_name_never_touch_each_other_and_a_held_firewall_is_named(lab, aws):
    began, ec2 = aws.inventory(), aws.client("ec2")
    aws.spec({"ports": 8080}, run="echo up")
    lab.apply("--state", "theirs")
    (theirs,) = aws.alive()
    assert f'Another state has a cluster called "train" here: {theirs.id}' in lab.apply().err
    (ours,) = set(aws.alive()) - {theirs}

    foreign = ec2.create_network_interface(SubnetId=ours.subnet_id, Groups=[ours.dynamic_group_list[0].id])
    holder = foreign["NetworkInterface"]["NetworkInterfaceId"]
    assert f"{holder} uses sg-" in lab.run("destroy", "train", "-y", code=1).err
    assert aws.alive() == [theirs]
    assert [r["type"] for r in json.loads(lab.run("state", "pull", "train").out)["resources"]] == ["firewall"]

    ec2.delete_network_interface(NetworkInterfaceId=holder)
    aws.fail("DeleteSecurityGroup", 400, "DependencyViolation", "resource has a dependent object", times=2)
    lab.run("destroy", "train", "-y")
    assert len(aws.inventory()["SecurityGroups"]) == len(began["SecurityGroups"]) + 1
    assert lab.run("logs", "train", "--state", "theirs").by_rank() == {0: ["up"]}


def test_a_machine_that_was_made_but_never_recorded_is_found_after_a_kill(lab, aws):
    began = aws.inventory()
    aws.spec(network={"create": True}, file_mounts={"/b": {"name": "kept"}}, run="echo up")
    applying = lab.start("apply", "train.yaml", "-y")
    (first,) = eventually(aws.alive, seconds=600)
    applying.kill()
    lab.finish(applying, code=None)
    eventually(lambda: not lab.client_processes())
    assert lab.apply().by_rank() == {0: ["up"]}
    assert first.state == "terminated" and len(aws.alive()) == 1
    assert len(aws.inventory()["Vpcs"]) == len(began["Vpcs"]) + 1
    lab.run("destroy", "train", "-y")
    aws.client("s3").delete_bucket(Bucket="kept")  # which outlives the cluster, even empty
    assert aws.inventory() == began


def test_leaving_spot_replaces_the_machine_and_a_private_cluster_has_no_public_address(lab, aws):
    aws.spec({"use_spot": True}, {"use_internal_ips": True}, run="echo up")
    assert "No internet access" in lab.apply().err
    (spot,) = aws.alive()
    assert [request["type"] for request in aws.gaps.spot_requests.values()] == ["one-time"]
    assert (spot.public_ip, set(aws.machines.dialled)) == (None, {spot.private_ip})
    assert "one-time requests" in lab.run("stop", "train", "-y", code=1).err

    aws.spec({}, {"use_internal_ips": True}, run="echo up")
    assert lab.planned()["train.node[0]"] == "replace"
    assert lab.apply("--allow-destroy").by_rank() == {0: ["up"]}
    (on_demand,) = aws.alive()
    assert (spot.state, on_demand.lifecycle) == ("terminated", None)


def test_a_stopped_machine_takes_a_new_type_and_a_larger_disk_and_starts_with_what_it_held(lab, aws):
    aws.spec({"instance_type": "m6i.large", "disk_size": 100}, setup="echo once >> ~/kept")
    lab.apply()
    (instance,) = aws.alive()
    lab.run("stop", "train", "-y")
    aws.spec({"instance_type": "m6i.xlarge", "disk_size": 200}, setup="echo once >> ~/kept", power="stopped")
    assert "Reboot to use the larger disk" in lab.apply().err
    assert (instance.state, instance.instance_type, instance.public_ip) == ("stopped", "m6i.xlarge", None)
    assert [volume["Size"] for volume in aws.inventory()["Volumes"]] == [200]
    assert lab.json("drift", "train")["findings"] == []
    lab.edit(power="running")
    lab.apply("--refresh")
    assert (aws.alive(), lab.shell("cat ~/kept").out, lab.planned("--refresh")) == ([instance], "once\n", {})
