"""The emulator's own checks can fail, so a test that passes against it has shown something."""

import contextlib
import subprocess

import pytest
import requests

from muster.stacks import toolchain
from tests.support.gcp.emulator import PROJECT, Emulator
from tests.support.gcp.samples import VM
from tests.support.mirror import CACHE

ZONE = f"compute/v1/projects/{PROJECT}/zones/us-central1-b"
NODES = f"tpu/v2/projects/{PROJECT}/locations/us-central1-b/nodes"


@pytest.fixture
def cloud(tmp_path):
    with contextlib.closing(Emulator(tmp_path)) as emulator, requests.Session() as session:
        session.trust_env = False
        session.headers["Authorization"] = "Bearer user"
        emulator.send = lambda verb, path, body=None, **more: session.request(
            verb, f"{emulator.url}/{path}", json=body, **more
        )
        yield emulator


def finished(cloud, reply):
    operation = reply.json()
    assert operation.get("status") == "RUNNING" or operation.get("done") is False, operation
    path = f"{ZONE}/operations/{operation['name']}" if "status" in operation else f"tpu/v2/{operation['name']}"
    return cloud.send("GET", path).json()


@pytest.mark.parametrize(
    ("verb", "path", "body", "said"),
    [
        ("GET", f"{ZONE}/instanses", None, "has no method"),
        ("GET", f"{ZONE}/instances?pageSize=1", None, "no query parameter pageSize"),
        ("GET", f"{ZONE}/instances?maxResults=many", None, "no integer"),
        ("GET", f"{ZONE}/instances/Capital", None, "does not match"),
        ("GET", f"{ZONE}/instances/vm/screenshot", None, "does not implement"),
        ("GET", "storage/v1/b/data/iam/testPermissions", None, "needs the parameter permissions"),
        ("POST", f"{ZONE}/instances", VM | {"lables": {}}, "no field lables"),
        ("POST", f"{ZONE}/instances", VM | {"canIpForward": "no"}, "no boolean"),
        ("POST", f"{ZONE}/instances", VM | {"scheduling": {"provisioningModel": "CHEAP"}}, "not among its values"),
        ("POST", f"{NODES}?nodeId=tpu", {"serviceAccount": {"scopes": []}}, "no field scopes"),
    ],
)
def test_a_request_that_departs_from_the_documents_is_a_mistake(cloud, verb, path, body, said):
    assert cloud.send(verb, path, body).status_code == 400
    (mistake,) = cloud.mistakes
    assert said in mistake


def test_a_reply_that_departs_from_the_documents_is_a_mistake(cloud):
    cloud.add("zones/us-central1-b/reservations/ours", status="FINE")
    assert cloud.send("GET", f"{ZONE}/reservations/ours").status_code == 400
    assert "the reply to compute.reservations.get" in cloud.mistakes[0]


def test_a_request_for_another_host_is_a_mistake(cloud):
    assert cloud.send("GET", ZONE, headers={"Host": "elsewhere.invalid"}).status_code == 403
    assert "left loopback" in cloud.mistakes[0]


def test_a_start_without_capacity_fails_in_its_operation_and_the_machine_stays_stopped(cloud):
    before = cloud.inventory()
    finished(cloud, cloud.send("POST", f"{ZONE}/instances", VM))
    assert cloud.inventory() != before
    assert cloud.send("POST", f"{ZONE}/instances/vm/setLabels", {"labelFingerprint": "old="}).status_code == 412
    cloud.power_off("vm")
    cloud.exhausted.add("us-central1-b")
    operation = finished(cloud, cloud.send("POST", f"{ZONE}/instances/vm/start"))
    assert operation["error"]["errors"][0]["code"] == "ZONE_RESOURCE_POOL_EXHAUSTED"
    assert cloud.instances()[0]["status"] == "TERMINATED"
    finished(cloud, cloud.send("DELETE", f"{ZONE}/instances/vm"))
    assert (cloud.inventory(), cloud.mistakes) == (before, [])


def test_a_list_comes_in_pages_after_its_filter(cloud):
    for name, team in zip("abcd", "xyxx", strict=True):
        cloud.send("POST", f"{ZONE}/instances", VM | {"name": name, "labels": {"team": team}})
    path = f"compute/v1/projects/{PROJECT}/aggregated/instances?filter=labels.team=x"
    first = cloud.send("GET", path).json()
    second = cloud.send("GET", f"{path}&pageToken={first['nextPageToken']}").json()
    names = [[i["name"] for i in page["items"]["zones/us-central1-b"]["instances"]] for page in (first, second)]
    assert (names, second.get("nextPageToken")) == ([["a", "c"], ["d"]], None)


def test_a_stale_generation_cannot_overwrite_an_object(cloud):
    cloud.add_bucket("state")
    path = "upload/storage/v1/b/state/o?uploadType=media&name=a/lock&ifGenerationMatch="
    generation = cloud.send("POST", f"{path}0", data=b"first").json()["generation"]
    assert [cloud.send("POST", path + g, data=g).status_code for g in ("0", generation, generation)] == [412, 200, 412]
    assert cloud.send("GET", "storage/v1/b/state/o/a%2Flock?alt=media").text == generation


def test_a_pods_worker_takes_its_key_unless_os_login_is_in_force(cloud, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    subprocess.run([toolchain.require("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "k"], check=True)
    metadata = {"ssh-keys": f"muster:{(tmp_path / 'k.pub').read_text()}"}
    pod = {"acceleratorType": "v2-32", "runtimeVersion": "tpu-ubuntu2204-base", "metadata": metadata}
    endpoints = finished(cloud, cloud.send("POST", f"{NODES}?nodeId=pod", pod))["response"]["networkEndpoints"]
    addresses = [endpoint["ipAddress"] for endpoint in endpoints]
    assert len(addresses) == 4
    assert addresses != sorted(addresses)
    assert cloud.send("POST", f"{NODES}/pod:stop").status_code == 400

    def hostname():
        options = [f"ProxyCommand={cloud.proxy_command}", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null"]
        ssh = [toolchain.require("ssh"), "-F", "/dev/null", "-i", tmp_path / "k", *(f"-o{o}" for o in options)]
        command = [*ssh, "-n", "-oBatchMode=yes", "-oIdentityAgent=none", f"muster@{addresses[3]}", "hostname"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    assert hostname().endswith("-w-3\n")
    cloud.kill_sshd("pod", 3)
    assert hostname() == ""
    cloud.revive_sshd("pod", 3)
    assert hostname().endswith("-w-3\n")
    cloud.project_metadata["enable-oslogin"] = "TRUE"
    assert (hostname(), cloud.mistakes) == ("", [])
