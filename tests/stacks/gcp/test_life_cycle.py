"""Whole applies, through the real Pulumi engine and Terraform's Google provider."""

import time

import pytest

from tests.support.gcp.emulator import PROJECT
from tests.support.lab import eventually
from tests.support.life_cycle import live_whole_life

pytestmark = pytest.mark.slow


def zones(calls):
    return [call.params["zone"] for call in calls]


def test_an_l4_cluster_from_plan_to_destroy_leaves_the_project_as_it_began(lab, gcp):
    began = gcp.inventory()
    gcp.spec({"accelerators": "L4", "ports": 6006, "labels": {"team": "vision"}}, {"ssh_from": "203.0.113.0/24"})

    def check_what_was_made():
        for call in gcp.called("compute.instances.insert"):
            body = call.body
            assert body["machineType"].endswith("/g2-standard-4")
            assert body["scheduling"]["onHostMaintenance"] == "TERMINATE"
            assert body["disks"][0]["initializeParams"]["sourceImage"].endswith("2404-nvidia-570-v20260305")
            assert body["labels"]["team"] == "vision"
            assert body["serviceAccounts"][0]["email"].startswith("muster-")
        rules = {
            (rule["priority"], kind, *rule.get("sourceRanges", ()), *rule[kind][0].get("ports", ()))
            for rule in gcp.every("firewalls")
            for kind in ("allowed", "denied")
            if rule.get(kind) and rule.get("targetTags")
        }
        assert rules == {
            (900, "allowed"),
            (900, "allowed", "203.0.113.0/24", "22"),
            (901, "denied", "0.0.0.0/0", "22"),
            (900, "allowed", "0.0.0.0/0", "6006"),
        }
        assert lab.planned("--refresh", env={"GOOGLE_CLOUD_PROJECT": "another"}) == {}

    live_whole_life(lab, "data", check_what_was_made)
    assert gcp.inventory() == began


def test_an_exhausted_zone_moves_to_the_next_and_a_stopped_cluster_waits_for_its_own(lab, gcp):
    began = gcp.inventory()
    gcp.spec({"accelerators": "T4:2", "region": None}, {"create": True}, num_nodes=2, run="echo up")
    reviewed = [place["region"] for place in lab.json("plan", "train.yaml")["clusters"][0]["places"]]
    assert reviewed[:2] == ["us-central1", "us-east1"]
    gcp.unavailable |= {(f"us-central1-{letter}", "nvidia-tesla-t4") for letter in "bcf"}
    gcp.exhausted |= {"us-central1-a", "us-east1-b"}
    assert lab.apply().by_rank() == {0: ["up"], 1: ["up"]}
    inserts = gcp.called("compute.instances.insert")
    assert list(dict.fromkeys(zones(inserts))) == ["us-central1-a", "us-east1-b", "us-east1-c"]
    assert inserts[-1].body["guestAccelerators"][0]["acceleratorCount"] == 2
    assert len(gcp.instances()) == 2 and len(gcp.every("networks")) == 2
    lab.shell("echo kept > ~/kept")

    lab.run("stop", "train", "-y")
    deletes = len(gcp.called("compute.instances.delete"))
    second = gcp.instances()[1]["name"]
    refusal = "The zone does not have enough resources available to fulfill the request."
    gcp.fail("compute.instances.start", 400, refusal, when=lambda call: call.params["instance"] == second, times=2)
    assert "No capacity" in lab.run("start", "train", "-y", code=1).err
    assert [machine["status"] for machine in gcp.instances()] == ["TERMINATED"] * 2
    assert "trying again" in lab.run("start", "train", "-y", "--retry-until-up").err
    assert lab.shell("cat ~/kept").by_rank() == {0: ["kept"], 1: ["kept"]}
    assert len(gcp.called("compute.instances.delete")) == deletes

    lab.run("destroy", "train", "-y")
    assert gcp.inventory() == began


def test_setup_survives_the_drivers_install_and_the_default_check_waits_for_it(lab, gcp):
    setup = "echo began >> ~/setups; while [ ! -e ~/go ]; do sleep 0.2; done; rm ~/go; echo ended >> ~/setups"
    gcp.spec({"accelerators": "L4"}, setup=setup, run="cat ~/setups", ready=None)
    assert "the image needs this check" in lab.run("plan", "train.yaml").out
    applying = lab.start("apply", "train.yaml", "-y")
    name = eventually(gcp.instances, seconds=600)[0]["name"]
    eventually(lambda: gcp.dialled, seconds=600)
    first_contact, home = time.monotonic(), gcp.node(name).root / "home/muster"
    eventually((home / "setups").exists)
    assert time.monotonic() - first_contact > 25  # the check's own 30 s, not a matter of speed
    gcp.kill_sshd(name)
    time.sleep(20)
    gcp.revive_sshd(name)
    (home / "go").touch()
    assert lab.finish(applying).by_rank() == {0: ["began", "ended"]}

    (home / "setups").unlink()
    applying = lab.start("apply", "train.yaml", "-y", "--rerun", "setup")
    eventually(lambda: (home / "setups").exists() and (home / "setups").read_text())
    gcp.reboot(name)
    (home / "go").touch()
    assert lab.finish(applying).by_rank() == {0: ["began", "began", "ended"]}


def test_a_private_spot_machine_grows_in_place_comes_back_after_preemption_and_can_be_purged(lab, gcp):
    gcp.add_bucket("public", {"a.txt": "shared"})
    keys = {"file_mounts": {"/in": "gs://public/a.txt"}, "run": "cat /in"}
    gcp.spec({"use_spot": True, "cpus": 2, "disk_size": 50}, {"use_internal_ips": True}, **keys)
    applied = lab.apply()
    assert "No internet access" in applied.err and applied.by_rank() == {0: ["shared"]}
    (machine,) = gcp.instances()
    assert set(gcp.dialled) == {machine["networkInterfaces"][0]["networkIP"]}
    assert not machine["networkInterfaces"][0].get("accessConfigs")

    narrowed = {"use_internal_ips": True, "ssh_from": "10.0.0.0/8"}
    gcp.spec({"use_spot": True, "cpus": 4, "disk_size": 80}, narrowed, **keys)
    assert lab.planned()["train.node[0]"] == "restart"
    lab.apply()
    assert [(m["id"], m["machineType"][-13:]) for m in gcp.instances()] == [(machine["id"], "n2-standard-4")]
    assert [disk["sizeGb"] for disk in gcp.every("disks")] == ["80"]
    admitting = [rule for rule in gcp.every("firewalls") if rule.get("allowed") and rule.get("targetTags")]
    assert [block for rule in admitting for block in rule.get("sourceRanges", ())] == ["10.0.0.0/8"]

    # A job ends with no one looking, and only then is its machine taken away.
    lab.edit(run="until [ -e ~/done ]; do sleep 0.2; done")
    lab.apply("--detach")
    earlier = gcp.machines.logged_consoles()
    (gcp.node(machine["name"]).root / "home/muster/done").touch()
    eventually(lambda: gcp.machines.logged_consoles() != earlier)
    gcp.preempt(machine["name"])
    assert "succeeded" in lab.run("recover").err and gcp.instances() == []
    lab.edit(**keys)
    assert lab.planned("--refresh")["train.node[0]"] == "create"
    lab.apply()
    (successor,) = gcp.instances()

    gcp.disabled.add("compute.googleapis.com")
    assert "gcloud services enable compute.googleapis.com" in lab.run("destroy", "train", "-y", code=1).err
    signed_out = {"GOOGLE_OAUTH_ACCESS_TOKEN": "", "GOOGLE_APPLICATION_CREDENTIALS": str(lab.root / "none.json")}
    assert "Nothing was forgotten" in lab.run("destroy", "train", "-y", "--purge", env=signed_out, code=1).err
    said = lab.run("destroy", "train", "-y", "--purge").err
    assert f"projects/{PROJECT}/zones/us-central1-a/instances/{successor['name']}" in said and "train.firewall" in said
    assert lab.json("status")["clusters"] == []

    gcp.disabled.clear()
    (purged,) = lab.json("status", "--all")["clusters"]
    assert purged["standing"] == "purged" and purged["destroy_command"] in said
    lab.run(*purged["destroy_command"].split()[1:], "-y")
    assert not gcp.instances() and lab.json("status", "--all")["clusters"] == []


def test_long_twin_names_both_apply_and_a_machine_that_was_never_recorded_is_found(lab, gcp):
    began = gcp.inventory()
    twins = ["x" * 69 + letter for letter in "ab"]
    gcp.spec({"cpus": 2}, run="echo up")
    lab.apply("-c", twins[0])
    gcp.held.add("compute.instances.insert")
    applying = lab.start("apply", "train.yaml", "-y", "-c", twins[1])
    eventually(lambda: len(gcp.called("compute.instances.insert")) >= 2, seconds=600)
    applying.kill()
    lab.finish(applying, code=None)
    eventually(lambda: not lab.client_processes())
    gcp.held.clear()
    assert "Another cluster has this name" not in lab.apply("-c", twins[1]).err
    assert len({machine["labels"]["muster-cluster"] for machine in gcp.instances()}) == len(gcp.instances()) == 2
    assert "destroyed" in lab.run("destroy", *twins, "-y", "--purge").out
    assert gcp.inventory() == began
