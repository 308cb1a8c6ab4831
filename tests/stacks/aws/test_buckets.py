"""Buckets on nodes, with the real rclone and FUSE."""

import contextlib

import pytest

from tests.support.gcp.emulator import Emulator
from tests.support.lab import eventually

pytestmark = pytest.mark.slow


def test_copies_mounts_and_waiting_for_uploads(lab, aws):
    s3 = aws.client("s3")
    for name in ("public", "adopted"):
        s3.create_bucket(Bucket=name)
    for key in ("set/a.txt", "set/deep/b.txt", "one.txt"):
        s3.put_object(Bucket="public", Key=key, Body=key.encode())
    lab.write("labels.csv", "v1")
    mounts = {
        "/copied": "s3://public/set",
        "~/single": "s3://public/one.txt",
        "/inputs": {"name": "made", "source": ["labels.csv"], "mode": "COPY"},
        "/direct": {"name": "adopted", "persistent": False},
        "/cached": {"name": "made", "mode": "MOUNT_CACHED"},
    }
    run = "echo $(cat /copied/deep/b.txt ~/single /inputs/labels.csv); echo direct > /direct/out; echo 1 > /cached/ckpt"
    aws.spec(file_mounts=mounts, envs={"MUSTER_UPLOAD_TIMEOUT": 15}, run=run)

    def stored(bucket, key):
        return s3.get_object(Bucket=bucket, Key=key)["Body"].read().decode()

    assert lab.apply().by_rank() == {0: ["set/deep/b.txtone.txtv1"]}
    assert (stored("adopted", "out"), stored("made", "ckpt")) == ("direct\n", "1\n")
    lab.write("labels.csv", "v2")
    assert lab.planned() == {"train.sync": "sync", "train.mount": "mount", "train.run": "run"}
    lab.shell("echo mine | tee /inputs/labels.csv /inputs/result /copied/a.txt ~/single")
    assert "Rank 0 has its own version of /inputs/labels.csv." in lab.apply(code=1).err
    assert lab.apply("--allow-overwrite").by_rank() == {0: ["set/deep/b.txtmine v2"]}
    assert lab.shell("cat /copied/a.txt ~/.muster/*/*/overwritten/*/inputs/labels.csv").out == "mine\nmine\n"

    aws.fail("PUT", 503, "SlowDown", when=lambda call: call.form["path"].endswith("/late"))
    lab.shell("echo 2 > /cached/late")
    (instance,) = aws.alive()
    replacing = ["apply", "train.yaml", "--replace", "train.node[0]", "--allow-destroy"]
    for words in (["stop", "train"], replacing, ["destroy", "train"]):
        assert "s3://made/late" in lab.run(*words, "-y", code=1).err
        assert (aws.alive(), instance.state) == ([instance], "running")
    aws.faults.clear()
    eventually(lambda: s3.list_objects_v2(Bucket="made", Prefix="late")["KeyCount"], seconds=600)
    assert stored("made", "late") == "2\n"
    assert {call.key for call in aws.calls if call.form.get("path", "").endswith("/ckpt")} == {"role", "test"}

    aws.fail("PUT", 403, "AccessDenied", when=lambda call: call.form["path"].endswith("/never"))
    lab.shell("echo 3 > /cached/never")
    lab.run("destroy", "train", "-y", "--abandon-uploads")
    assert (aws.alive(), stored("made", "ckpt"), stored("adopted", "out")) == ([], "1\n", "direct\n")


def test_a_bucket_goes_only_when_the_plan_says_so_and_takes_the_role_with_it(lab, aws):
    s3, ec2 = aws.client("s3"), aws.client("ec2")
    mounts = {"/b": {"name": "scratch", "persistent": False, "mode": "MOUNT_CACHED"}}
    aws.spec(file_mounts=mounts, run="echo 1 > /b/result")
    lab.apply()

    # An apply that would have removed it fails half way, and the spec goes back.
    lab.edit(file_mounts={})
    assert "--allow-destroy" in lab.apply(code=1).err
    aws.fail("DeleteInstanceProfile", 403, "AccessDenied")
    aws.answers_to_lose.add("DeleteInstanceProfile")  # so the SDK asks again, as it may on any busy machine
    assert "iam:DeleteInstanceProfile" in lab.apply("--allow-destroy", code=1).err
    aws.faults.clear()
    lab.edit(file_mounts=mounts)
    lab.apply()
    assert s3.get_object(Bucket="scratch", Key="result")["Body"].read() == b"1\n"

    lab.edit(file_mounts={})
    lab.apply("--allow-destroy")
    assert s3.list_buckets()["Buckets"] == []
    assert ec2.describe_iam_instance_profile_associations()["IamInstanceProfileAssociations"] == []
    assert [aws.inventory()[kind] for kind in ("Roles", "InstanceProfiles")] == [[], []]
    assert (lab.shell("ls /b").out, lab.planned("--refresh")) == ("", {})


def test_a_public_bucket_of_the_other_cloud_is_copied_without_a_role(lab, aws):
    with contextlib.closing(Emulator(lab.root)) as google:
        google.add_bucket("open_data", {"set/a.txt": "for everyone"})
        google.policies["open_data"]["bindings"].append({"role": "roles/storage.objectViewer", "members": ["allUsers"]})
        aws.machines.storage_endpoint = lab.env["GOOGLE_STORAGE_CUSTOM_ENDPOINT"] = f"{google.url}/storage/v1/"
        aws.spec(file_mounts={"/data": "gs://open_data/set"}, run="cat /data/a.txt")
        applied = lab.apply()
        assert applied.by_rank() == {0: ["for everyone"]} and "only if it is public" in applied.err
        assert {call.token for call in google.calls} == {""} and aws.called("CreateRole") == []
