"""A bucket inside a container, with the real rclone, FUSE and podman."""

import contextlib

import pytest

from tests.support.registry import Registry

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
