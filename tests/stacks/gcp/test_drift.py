"""Drift in a project's machines, firewall rules and buckets, and its repair."""

import pytest

from tests.support.gcp.world import COMPUTE, HOME
from tests.support.lab import eventually

pytestmark = pytest.mark.slow


def test_drift_in_machines_rules_and_buckets_is_named_and_repaired(lab, gcp):
    lab.write("data/a.txt", "uploaded")
    mounts = {"/data": {"name": "ours", "source": "data", "mode": "COPY"}}
    gcp.spec({"cpus": 2, "labels": {"team": "a"}, "ports": 80}, num_nodes=2, file_mounts=mounts)
    lab.apply()
    eventually(lambda: "Machines are idle" in lab.run("drift").err)  # which takes a whole second of idleness

    first, second = gcp.instances()
    first["labels"] = {"muster-cluster": "train", "theirs": "kept"}
    second["machineType"] = second["machineType"].replace("standard-2", "standard-4")
    ports = next(rule for rule in gcp.every("firewalls") if rule["name"].endswith("-ports"))
    gcp.remove(ports["selfLink"])
    opening = {"allowed": [{"IPProtocol": "all"}], "sourceRanges": ["0.0.0.0/0"], "priority": 1000}
    gcp.add(
        "global/firewalls/hole",
        network=f"{COMPUTE}{HOME}/global/networks/default",
        targetTags=ports["targetTags"],
        **opening,
    )
    del gcp.resources["b/ours"], gcp.objects["ours"], gcp.policies["ours"]
    assert {(found["address"], found["kind"]) for found in lab.json("drift", code=2)["findings"]} == {
        ("train.node[0]", "retagged"),
        ("train.node[1]", "resized"),
        ("train.firewall", "rule_added"),
        ("train.firewall", "rule_removed"),
        ("train.bucket[ours]", "bucket_gone"),
    }
    lab.apply("--refresh")
    lab.run("drift")
    assert first["labels"]["theirs"] == "kept" and gcp.files("ours") == {"a.txt": b"uploaded"}

    gcp.remove(gcp.every("routes")[0]["selfLink"])
    gcp.every("disks")[0]["sizeGb"] = first["disks"][0]["diskSizeGb"] = "500"
    said = lab.run("drift", code=2).err
    assert "put it back by hand" in said and "set disk_size to 500" in said
    assert lab.planned("--refresh") == {}
