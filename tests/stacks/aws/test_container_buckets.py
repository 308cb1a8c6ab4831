"""A bucket inside a container, with the real rclone, FUSE and podman."""

import contextlib

import pytest

from tests.support.lab import is_alive
from tests.support.registry import Registry
from tests.support.release import unpack_release

pytestmark = pytest.mark.slow


def test_a_mounted_bucket_shows_inside_also_when_mounted_again_and_after_a_boot(lab, aws, monkeypatch):
    s3 = aws.client("s3")
    for name in ("first", "second"):
        s3.create_bucket(Bucket=name)
        s3.put_object(Bucket=name, Key="name", Body=name.encode())
    with contextlib.closing(Registry()) as registry:
        settings = registry.serve(lab)
        monkeypatch.setenv("PATH", lab.env["PATH"])  # the emulator boots its nodes in this process

        def mount(bucket, run, tag="one"):
            mounts = {"/data": {"source": f"s3://{bucket}"}, "~/one": f"s3://{bucket}/name", **settings}
            aws.spec({"image_id": f"docker:{registry.publish(tag)}"}, file_mounts=mounts, run=run)

        mount("first", "echo $(cat /data/name ~/one); cat /version > /data/out; : > /kept")
        assert lab.apply().by_rank() == {0: ["firstfirst"]}
        assert s3.get_object(Bucket="first", Key="out")["Body"].read() == b"one"
        mount("second", "echo $(cat /data/name ~/one) /kept*")
        assert lab.apply().by_rank() == {0: ["secondsecond /kept"]}
        mount("second", "echo $(cat /data/name /version); : > /kept", tag="two")
        assert lab.apply("--allow-destroy").by_rank() == {0: ["secondtwo"]}
        lab.run("stop", "train", "-y")
        lab.run("start", "train", "-y")
        assert lab.shell("cat /data/name /kept").out == "second"
        lab.run("destroy", "train", "-y")


def test_the_container_and_mount_of_the_first_release_are_taken_over_as_they_are(lab, aws, monkeypatch):
    s3 = aws.client("s3")
    s3.create_bucket(Bucket="data")
    lab.write("single", "first")
    with contextlib.closing(Registry()) as registry:
        mounts = {"/data": {"source": "s3://data"}, "~/it's é": "single", **registry.serve(lab)}
        monkeypatch.setenv("PATH", lab.env["PATH"])
        resources = {"image_id": f"docker:{registry.publish('one')}"}
        aws.spec(resources, file_mounts=mounts, run="echo -n kept >/kept; sleep 995")
        lab.apply("--detach", env=unpack_release(lab.root / "release"))
        with monkeypatch.context() as patch:
            patch.setattr(lab, "node_folders", lambda: list(aws.machines.folder.glob("*")))
            (job,), (rclone,) = lab.sleepers(1, "995"), lab.node_processes("bucket:data")
        assert not {"train.mount", "train.container", "train.run"} & set(lab.planned())
        assert lab.shell("cat /kept").out == "kept" and is_alive(job)

        lab.write("single", "second")
        aws.spec(resources, file_mounts=mounts, run="cat /kept ~/it* >/data/out")
        lab.apply("--allow-interrupt")
        assert s3.get_object(Bucket="data", Key="out")["Body"].read() == b"keptsecond"
        assert is_alive(rclone) and not is_alive(job)
        lab.run("destroy", "train", "-y")
