"""A Ray file on the emulated GCP, with plain commands where Ray's would be."""

import pytest
import yaml

from tests.support.gcp.world import PROJECT
from tests.support.proxy_token import MARKER, files_with_marker, needing_token

pytestmark = pytest.mark.slow


def test_a_ray_file_runs_in_its_own_project_and_zones_with_its_metadata(lab, gcp):
    lab.env["GOOGLE_CLOUD_PROJECT"] = "another-project"
    metadata = [{"key": "job", "value": "tuning"}, {"key": "db-password", "value": MARKER}]
    worker = {"machineType": "n1-standard-4", "metadata": {"items": metadata}}
    worker["tags"] = {"items": ["web"]}
    place = {"project_id": PROJECT, "region": "us-central1", "availability_zone": "us-central1-c,us-central1-b"}
    keys = {
        "cluster_name": "train",
        "provider": {"type": "gcp", **place},
        "auth": {"ssh_proxy_command": needing_token(gcp.proxy_command)},
        "head_node": {"machineType": "n2-standard-2"},
        "worker_nodes": worker,
        "min_workers": 1,
        "setup_commands": [],
        "head_start_ray_commands": ["echo head > started"],
        "worker_start_ray_commands": ["echo worker > started"],
    }
    lab.write("train.yaml", yaml.safe_dump(keys))
    lab.apply()
    assert lab.shell("cat started").by_rank() == {0: ["head"], 1: ["worker"]}
    calls = gcp.called("compute.instances.insert")
    assert {(call.params["project"], call.params["zone"]) for call in calls} == {(PROJECT, "us-central1-b")}
    (made,) = (call.body for call in calls if call.body["machineType"].endswith("n1-standard-4"))
    assert all(item in made["metadata"]["items"] for item in metadata) and "web" in made["tags"]["items"]
    assert lab.planned("--refresh") == {}
    assert files_with_marker(lab.project / ".muster", lab.root / "state") == []
