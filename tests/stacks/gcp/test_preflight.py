"""What is found before anything is made."""

import pytest

from tests.support.gcp.world import COMPUTE, HOME

NETWORK = f"{COMPUTE}{HOME}/global/networks/default"
SSH = [{"IPProtocol": "tcp", "ports": ["20-30"]}]


def no_route(gcp):
    gcp.remove(gcp.every("routes")[0]["selfLink"])


def rule(**fields):
    return lambda gcp: gcp.add("global/firewalls/theirs", network=NETWORK, direction="INGRESS", **fields)


def reserve(kind):
    reserved = {"instanceProperties": {"machineType": kind}}
    return lambda gcp: gcp.add("zones/us-central1-c/reservations/ours", specificReservation=reserved)


def nothing(gcp):
    return None


REFUSED = {
    "api": (lambda gcp: gcp.disabled.add("compute.googleapis.com"), {}, {}, "services enable compute.googleapis.com"),
    "tpu-api": (
        lambda gcp: gcp.disabled.add("tpu.googleapis.com"),
        {"accelerators": "tpu-v2-8"},
        {},
        "services enable tpu.googleapis.com",
    ),
    "route": (no_route, {}, {}, "by the internet gateway, and there is none"),
    "deny": (rule(priority=100, denied=SSH, sourceRanges=["0.0.0.0/0"]), {}, {}, "The rule theirs denies SSH"),
    "tags": (
        lambda gcp: gcp.remove("global/firewalls/default-allow-ssh"),
        {},
        {"security_groups": ["ours"]},
        "admits SSH to the tags ours",
    ),
    "quota": (
        lambda gcp: gcp.quotas.update({("us-central1", "NVIDIA_L4_GPUS"): 0}),
        {},
        {},
        "NVIDIA_L4_GPUS allows 0, and this needs 1",
    ),
    "all-gpus": (
        lambda gcp: gcp.quotas.update({("global", "GPUS_ALL_REGIONS"): 0}),
        {},
        {},
        "GPUS_ALL_REGIONS allows 0",
    ),
    "os-login": (lambda gcp: setattr(gcp, "require_os_login", True), {}, {}, "OS Login is required"),
    "network": (nothing, {}, {"vpc": "research"}, "networks/research does not exist"),
    "subnet": (nothing, {}, {"subnets": ["gpus"]}, "no subnet called gpus in us-central1"),
    "disk": (nothing, {"disk_size": 20}, {}, "needs a disk of 50 GB"),
    "image": (nothing, {"image_id": "ours"}, {}, "There is no image ours"),
    "reservation": (reserve("g2-standard-8"), {"reservation": "ours"}, {}, "is for g2-standard-8, not g2-standard-4"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", REFUSED)
def test_a_cause_is_named_and_nothing_is_made(lab, gcp, case):
    arrange, resources, network, said = REFUSED[case]
    arrange(gcp)
    began = gcp.inventory()
    gcp.spec({"accelerators": "L4"} | resources, network)
    assert said in lab.apply(code=1).err
    assert gcp.inventory() == began and lab.json("status")["clusters"] == []


def test_what_does_not_stand_in_the_way_passes_and_a_denied_check_is_a_warning(lab, gcp):
    rule(priority=1000, denied=SSH, sourceRanges=["0.0.0.0/0"])(gcp)
    reserve("g2-standard-4")(gcp)
    gcp.quotas["us-central1", "NVIDIA_L4_GPUS"] = 0  # a reservation has taken its quota already
    gcp.fail("compute.routes.list", 403, "Required 'compute.routes.list' permission for 'projects/lab-project'")
    gcp.spec({"accelerators": "L4", "reservation": "ours"})
    said = lab.run("doctor", "train.yaml").out
    assert "The preflight passes in us-central1-c." in said and "may not check the routes" in said


def test_a_spot_cluster_is_warned_if_its_consoles_cannot_be_logged(lab, gcp):
    gcp.forbid_serial_logging = True
    gcp.spec({"use_spot": True})
    assert "A policy forbids logging the consoles" in lab.run("doctor", "train.yaml").out
