"""Buckets of a real SeaweedFS, in pods whose image has neither rclone nor FUSE."""

import pytest

from tests.support.kubernetes.namespace import resources
from tests.support.seaweedfs import ACCESS_KEY, SECRET_KEY, seaweedfs

pytestmark = pytest.mark.rig
NODE_ADDRESS = "10.200.0.1"  # in the rig's own network, which pods share with the tests


def test_a_plain_pod_copies_and_uploads_and_a_privileged_one_mounts(lab, k):
    lab.env |= {"LAB_ACCESS_KEY_ID": ACCESS_KEY, "LAB_SECRET_ACCESS_KEY": SECRET_KEY}
    with seaweedfs(lab.root / "seaweedfs", NODE_ADDRESS) as server:
        server.add("data", {"set/a.txt": "a"})
        lab.spec(
            resources=resources(),
            stores={"lab": {"endpoint": server.endpoint}},
            file_mounts={"/data": "lab://data/set"},
            artifacts={"out": "lab://data/results"},
            run="mkdir -p out; cp /data/a.txt out/; cp /data/a.txt /data/b.txt",
        )
        lab.apply()
        assert server.objects("data") == {"set/a.txt": "a", "results/a.txt": "a"}

        lab.edit(file_mounts={"/data": {"source": "lab://data/set"}})
        assert "A pod cannot mount" in lab.apply(code=1).err
        privileged = {"spec": {"containers": [{"securityContext": {"privileged": True}}]}}
        lab.edit(config={"kubernetes": {"pod_config": privileged}})
        lab.apply("--allow-destroy")
        assert server.objects("data")["set/b.txt"] == "a"
        assert SECRET_KEY not in str(k.find("pods,secrets,configmaps"))
        lab.run("destroy", "train", "-y")
