"""Prices and candidates. Nothing here has credentials or a network."""

import functools
import http.server
import re
import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from muster import MusterError
from muster.stacks import registry
from muster.stacks.aws.catalog import AwsCatalog
from muster.stacks.pricing.price_tables import MachineType, PriceTable
from tests.support.model import plan_for, state_after

FULL = """InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Price,SpotPrice,Region,AvailabilityZone
g9.large,A10G,1,4,16,0.50,0.10,us-west-1,usw1-az1
g9.large,A10G,1,4,16,0.50,0.20,us-west-1,usw1-az2
g9.large,A10G,1,4,16,0.40,,af-south-1,afs1-az1
"""


@pytest.fixture
def cloud():
    return registry.open_catalog("aws")


def places(cloud, **resources):
    plan = plan_for({"resources": resources}, {}, cloud=cloud)
    return [f"{candidate.site} {candidate.shapes['node'].instance_type}" for candidate in plan.candidates]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("resources", "first"),
    [
        ({}, ["us-east-1 m6i.2xlarge", "us-east-2 m6i.2xlarge"]),
        ({"cpus": "2+"}, ["us-east-1 m6i.large"]),
        ({"cpus": 4, "memory": "8x"}, ["us-east-1 r6i.xlarge"]),
        ({"memory": "60+"}, ["us-east-1 r6i.2xlarge"]),
        ({"accelerators": "T4", "cpus": "8+", "infra": "aws/eu-west-1"}, ["eu-west-1 g4dn.2xlarge"]),
        ({"accelerators": "A100:8", "zone": "us-west-2b"}, ["us-west-2b p4d.24xlarge"]),
        ({"instance_type": "g5.xlarge", "image_id": {"us-west-2": "ami-12345678"}}, ["us-west-2 g5.xlarge"]),
        ({"accelerators": {"A10G": 1, "T4": 1}}, ["us-east-1 g4dn.xlarge"]),
        ({"any_of": [{"cloud": "gcp"}, {"cloud": "aws", "accelerators": "L4"}]}, ["us-east-1 g6.xlarge"]),
        ({"region": "us-east-2", "accelerators": ["A10G", "T4"]}, ["us-east-2 g5.xlarge", "us-east-2 g4dn.xlarge"]),
        (
            {"region": "us-east-2", "ordered": [{"cpus": 16}, {"cpus": 2}]},
            ["us-east-2 m6i.4xlarge", "us-east-2 m6i.large"],
        ),
    ],
)
def test_where_a_request_is_placed(cloud, resources, first):
    assert places(cloud, **resources)[: len(first)] == first


@pytest.mark.unit
@pytest.mark.parametrize(
    ("resources", "said"),
    [
        ({"accelerators": "A100:4"}, r"p4d\.24xlarge \(A100:8"),
        ({"accelerators": "T4", "cpus": 6}, r"g4dn\.2xlarge"),
        ({"accelerators": "H100", "max_hourly_cost": 2}, r"from \$6\.88 an hour"),
        ({"accelerators": "A10"}, 'Did you mean "A10G"'),
        ({"instance_type": "g5.xlarge", "accelerators": "T4"}, "That type is g5.xlarge"),
        ({"region": "us-eats-1"}, 'Did you mean "us-east-1"'),
        ({"region": "us-east-1", "zone": "us-west-2a"}, "no such region or zone"),
        ({"labels": {"aws:x": 1}}, "EC2 would refuse aws:x"),
    ],
)
def test_an_impossible_request_says_what_is_nearest(cloud, resources, said):
    with pytest.raises(MusterError) as refusal:
        places(cloud, **resources)
    assert re.search(said, " ".join(f"{d.detail} {d.fix}" for d in refusal.value.diagnostics))


@pytest.mark.unit
@pytest.mark.parametrize(
    "resources", [{"instance_type": "g99.huge"}, {"accelerators": "T4", "region": "ap-south-2"}, {"use_spot": True}]
)
def test_what_the_catalog_lacks_still_plans_with_its_cost_unknown(cloud, resources):
    assert plan_for({"resources": resources}, {}, cloud=cloud).cost_after is None


@pytest.mark.unit
def test_cost_before_and_after_includes_disks(cloud):
    keys = {"num_nodes": 2, "resources": {"accelerators": "A10G", "disk_size": 730}}
    state = state_after(keys, {}, cloud=cloud)
    grown = plan_for(keys | {"num_nodes": 4}, {}, state, cloud)
    assert (grown.cost_before, grown.cost_after) == (pytest.approx(2 * 1.086), pytest.approx(4 * 1.086))
    assert plan_for(keys | {"power": "stopped"}, {}, state, cloud).cost_after == pytest.approx(2 * 0.08)


@pytest.mark.unit
def test_a_new_catalog_never_makes_a_diff(cloud):
    keys = {"resources": {"accelerators": "A10G"}}
    state = state_after(keys, {}, cloud=cloud)
    cheaper = {"g9.large": MachineType("g9.large", {"A10G": 1}, 4, 16, {"us-east-1": 0.01})}
    dearer = {"g5.xlarge": replace(cloud.prices.types["g5.xlarge"], prices={"us-east-1": 9})}
    for types in (cheaper, cheaper | dearer):
        assert plan_for(keys, {}, state, AwsCatalog(PriceTable(types, is_full=True))).changes == ()


@pytest.mark.unit
@pytest.mark.parametrize("edit", [{"resources": {"region": "eu-west-1"}}, {"network": {"create": True}}])
def test_a_cluster_never_moves(cloud, edit):
    with pytest.raises(MusterError, match="cannot move"):
        plan_for(edit, {}, state_after({}, {}, cloud=cloud), cloud)


@pytest.mark.unit
def test_a_smaller_disk_is_a_replacement_that_loses_it(cloud):
    state = state_after({"resources": {"disk_size": 200}}, {}, cloud=cloud)
    change = plan_for({"resources": {"disk_size": 100}}, {}, state, cloud).change("node")
    assert (change.action, change.risks) == ("replace", ("loses_disk",))


@pytest.mark.unit
def test_what_is_open_and_what_is_lost_is_marked(cloud):
    keys = {"resources": {"accelerators": "T4"}, "network": {"ssh_from": "203.0.113.0/24"}}
    keys["file_mounts"] = {"/a": {"name": "kept"}, "/b": {"name": "scratch", "persistent": False}}
    state = state_after(keys, {}, cloud=cloud)
    assert plan_for(keys, {}, cloud=cloud).change("node").risks == ("never_stops",)
    plan = plan_for(keys | {"resources": {"accelerators": "T4", "ports": 80}, "file_mounts": {}}, {}, state, cloud)
    risks = {change.address: change.risks for change in plan.changes if change.risks}
    assert risks == {"train.firewall": ("opens_to_world",), "train.bucket[scratch]": ("loses_disk",)}


def test_plan_needs_no_credentials_no_network_and_no_extra_and_apply_says_how_to_get_it(lab):
    lab.spec(resources={"accelerators": "A10G:1", "disk_size": 730}, num_nodes=4)
    without = "import sys; sys.modules.update(boto3=None, botocore=None, pulumi_aws=None); "
    without += "import socket; socket.socket.connect = None; from muster.engine.cli.main import main; main()"
    run = functools.partial(subprocess.run, cwd=lab.project, env=lab.env, capture_output=True, text=True)
    planned = run([sys.executable, "-c", without, "plan", "train.yaml"])
    assert "cost: $0.00 -> $4.34 an hour, $0.00 -> $3,171.12 a month" in planned.stdout
    assert "SSH is open to every address" in planned.stderr
    assert "pip install '.[aws]'" in run([sys.executable, "-c", without, "apply", "train.yaml", "-y"]).stderr


def test_offers_are_listed_by_price_and_an_update_replaces_the_table(lab):
    def offers(*words):
        return [(o["instance_type"], o["region"], o["hourly_cost"]) for o in lab.json("offers", *words)["offers"]]

    assert offers("--gpus", "a100:8")[0] == ("p4d.24xlarge", "us-east-1", 21.9576)
    prices = [price for _, _, price in offers("--gpus", "A10G")]
    assert prices == sorted(prices) and len(set(prices)) > 3

    lab.write("vms.csv", FULL)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=lab.project)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert (
            "SkyPilot catalog"
            in lab.run("catalog", "update", "--from", f"http://127.0.0.1:{server.server_port}/vms.csv").out
        )
    lab.write("bad.csv", FULL.replace("0.40", "cheap"))
    assert "bad.csv:4: error" in lab.run("catalog", "update", "--from", "bad.csv", code=1).err
    assert offers("--gpus", "A10G") == [("g9.large", "us-west-1", 0.5)]
    assert offers("--gpus", "A10G", "--spot") == [("g9.large", "us-west-1", 0.2)]
    assert offers("--gpus", "A10G", "--region", "af-south-1") == [("g9.large", "af-south-1", 0.4)]
