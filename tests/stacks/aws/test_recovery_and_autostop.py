"""What happens with no one at the keyboard: spot recovery and autostop."""

import base64

import pytest

from tests.support.lab import eventually

pytestmark = pytest.mark.slow


def test_with_no_survivors_a_job_moves_inside_the_reviewed_list_and_keeps_its_bucket(lab, aws):
    mounts = {"/ckpt": {"name": "checkpoints", "persistent": False}}
    run = "cat /ckpt/log > ~/seen; echo $SKYPILOT_TASK_ID | cat ~/seen - > /ckpt/log; "
    run += "until [ -e ~/done ]; do sleep 0.2; done"
    aws.spec(
        {"use_spot": True, "region": None, "accelerators": "A100-80GB:8"}, file_mounts=mounts, run=run, detach=True
    )
    assert [p["region"] for p in lab.json("plan", "train.yaml")["clusters"][0]["places"]] == ["us-east-1", "us-west-2"]
    lab.apply()
    task, s3 = lab.status()["job"]["id"], aws.client("s3")

    def log():
        listed = s3.list_objects_v2(Bucket="checkpoints")["KeyCount"]
        return s3.get_object(Bucket="checkpoints", Key="log")["Body"].read().decode().split() if listed else []

    eventually(log)
    aws.client("ec2").terminate_instances(InstanceIds=[instance.id for instance in aws.alive()])
    assert {found["kind"] for found in lab.json("drift", code=2)["findings"]} == {"preempted", "job_died"}
    full = {"us-east-1", "us-west-2"}
    aws.fail("RunInstances", 400, "MaxSpotInstanceCountExceeded", when=lambda call: call.region in full)
    assert "No zone has capacity" in lab.run("recover", code=1).err
    assert (aws.alive(), lab.status()["region"], log()) == ([], "us-east-1", [task])

    full.remove("us-west-2")
    lab.run("recover")
    eventually(lambda: log() == [task, task])
    assert lab.status()["region"] == "us-west-2" and lab.planned("--refresh") == {}
    assert [group["GroupName"] for group in aws.inventory()["SecurityGroups"]] == ["default"]

    # The job ends with no one looking, and only then is its machine taken away.
    (instance,) = aws.alive()
    (aws.machines.folder / instance.id / "root/home/muster/done").touch()
    eventually(lambda: aws.machines.console(instance))
    aws.client("ec2", "us-west-2").terminate_instances(InstanceIds=[instance.id])
    assert "succeeded" in lab.run("recover").err and aws.alive() == []
    lab.run("destroy", "train", "-y")
    assert (aws.alive(), s3.list_buckets()["Buckets"]) == ([], [])


def test_a_machine_that_powers_itself_off_is_expected_and_one_that_someone_stops_is_not(lab, aws):
    aws.spec({"autostop": 1}, run="echo up")
    lab.apply()
    (instance,) = aws.alive()
    aws.client("ec2").stop_instances(InstanceIds=[instance.id])
    assert [found["kind"] for found in lab.json("drift", code=2)["findings"]] == ["stopped"]
    lab.apply("--refresh")
    eventually(lambda: aws.machines.halted(instance), seconds=300)
    assert "Stopped by autostop" in lab.run("drift").err and instance.state == "stopped"
    aws.spec({"autostop": {"idle_minutes": 30, "down": True}}, run="echo again")
    lab.run("plan", "train.yaml", "--out", "reviewed.plan")
    assert lab.run("apply", "train.yaml", "--reviewed", "reviewed.plan").by_rank() == {0: ["again"]}
    assert instance.instance_initiated_shutdown_behavior == "terminate"

    # Its user data stays as it was made, since the provider would stop the machine to change it.
    assert b"-mmin +61" in base64.b64decode(str(instance.user_data))
    aws.spec({"labels": {"team": "a"}}, run="echo again")
    assert lab.planned() == {"train.node[0]": "update", "train.access": "update"}
    lab.apply()
    assert (aws.alive(), aws.called("StopInstances")) == ([instance], [])
    assert instance.instance_initiated_shutdown_behavior == "stop"
