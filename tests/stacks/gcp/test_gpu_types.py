"""A GPU type that the price table lacks, from the preflight to the job."""

import json

import pytest


@pytest.mark.slow
def test_an_unpriced_type_counts_against_quota_and_gets_its_driver_and_its_count(lab, gcp):
    gcp.spec({"instance_type": "g4-standard-96"}, run="echo $SKYPILOT_NUM_GPUS_PER_NODE")
    gcp.quotas["global", "GPUS_ALL_REGIONS"] = 1
    assert "GPUS_ALL_REGIONS allows 1, and this needs 2" in lab.apply(code=1).err
    gcp.quotas.clear()
    applied = lab.apply()
    assert applied.by_rank() == {0: ["2"]} and "nothing stops these GPUs" in applied.all
    (machine,) = gcp.instances()
    assert {"key": "install-nvidia-driver", "value": "True"} in machine["metadata"]["items"]
    assert machine["scheduling"]["onHostMaintenance"] == "TERMINATE"

    # As a release that did not know the type has stored it.
    state = json.loads(lab.run("state", "pull", "train").out)
    del state["machines"][0]["shape"]["accelerators"]
    lab.run("state", "push", lab.write("older.json", json.dumps(state)))
    lab.edit(file_mounts={"~/older.json": "older.json"})
    assert lab.apply().by_rank() == {0: ["2"]}
