"""Evictions, OOM kills and edits by others: each is named, and put right."""

import pytest

from tests.support.kubernetes.namespace import resources
from tests.support.lab import eventually, read_until

pytestmark = pytest.mark.rig

# Each rank saves its step when it is told to end, and a job that finds one goes on from there.
TRAINING = """
    step=$(cat /ckpt/step-$MUSTER_NODE_RANK 2>/dev/null || echo 0)
    echo "rank $MUSTER_NODE_RANK on $HOSTNAME from step $step $(cat version)" | tee -a /ckpt/starts
    ((step)) && exit
    trap 'sleep 1; echo 7 >/ckpt/step-$MUSTER_NODE_RANK; exit' TERM
    echo training
    sleep 999 & wait
"""


def test_an_evicted_job_is_recovered_once_from_its_checkpoint(lab, k):
    began = k.contents()
    lab.write("work/version", "one")
    volumes = {"/ckpt": {"size": "1Gi", "config": k.provide_volumes()}}
    lab.spec(resources=resources(), num_nodes=2, workdir="work", volumes=volumes, run=TRAINING)
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "] training", times=2)
    survivor = k.pod("train-0")
    k.evict("train-1")
    said = lab.finish(applying, code=1).err
    assert "Rank 1 of train was lost with its machine. The pod was evicted" in said and "muster recover" in said
    (finding,) = lab.json("drift", code=2)["findings"]
    assert (finding["address"], finding["kind"]) == ("train.node[1]", "terminated") and "evicted" in finding["actual"]

    lab.write("work/version", "two")  # which a recovery does not read
    assert "Recovered" in lab.run("recover").err
    lab.run("logs", "train", "--status", "-f")
    assert "Nothing to recover" in lab.run("recover").err
    starts = lab.shell("sort /ckpt/starts", "--ranks", "1").out.replace("[rank 1] ", "").splitlines()
    assert starts == [f"rank {rank} on train-{rank} from step {step} one" for rank in (0, 1) for step in (0, 7)]
    assert k.pod("train-0") == survivor and len(k.pods()) == 2

    # A job ends with no one looking, and only then are its pods taken away.
    lab.edit(run="until [ -e /ckpt/done ]; do sleep 0.2; done")
    lab.apply("--detach")
    k("exec", survivor, "--", "touch", "/ckpt/done")

    def announcing():
        return {event["involvedObject"]["name"] for event in k.find("events") if " run-3 " in event.get("message", "")}

    eventually(lambda: len(announcing()) == 2)
    k("delete", "pods", "--all")
    assert "job 3 succeeded" in lab.run("recover").err and k.pods() == {}
    lab.run("destroy", "train", "-y")
    assert k.contents() == began


def test_a_job_that_shares_its_process_ids_still_gets_time_to_save(lab, k):
    volumes = {"/ckpt": {"size": 1, "config": k.provide_volumes()}}
    config = {"kubernetes": {"pod_config": {"spec": {"shareProcessNamespace": True}}}}
    lab.spec(resources=resources(), volumes=volumes, config=config, run=TRAINING.replace("$(cat version)", ""))
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "] training")
    k("delete", "pod", k.pod("train-0"))
    assert "deleted" in lab.finish(applying, code=1).err
    assert "from step 7" in lab.apply().out


def test_an_oom_kill_is_named(lab, k):
    limited = {"kubernetes": {"set_pod_resource_limits": 4}}
    lab.spec(resources=resources(cpus=0.2, memory="80MB"), config=limited, run="tail /dev/zero")
    # With cgroup v1 the kernel kills one process, and with v2 the whole container.
    assert "ran out of memory" in lab.apply(code=1).err


def test_drift_finds_others_edits_and_a_repair_undoes_them(lab, k):
    volumes = {"/data": {"size": 1, "config": k.provide_volumes(2)}}
    lab.spec(resources=resources(ports=8080, labels={"team": "vision"}), num_nodes=3, volumes=volumes)
    lab.apply()
    kept = k.pod("train-0")
    peers, ports = (service["metadata"]["name"] for service in k.find("services"))
    k("label", "pod", kept, "--overwrite", "team=other", "muster/lineage-", "added=by-others")
    k("delete", "pod", k.pod("train-1"))
    k("set", "image", f"pod/{k.pod('train-2')}", "node=muster.test/pause:1")
    k("patch", "service", ports, "-p", '{"spec": {"type": "NodePort", "selector": {"more": "x"}}}')
    k("delete", "service", peers)
    eventually(lambda: k.pods()["train-2"]["status"]["containerStatuses"][0]["state"].keys() != {"running"})
    assert lab.findings() == {
        ("train.node[0]", "retagged"),
        ("train.node[1]", "terminated"),
        ("train.node[2]", "terminated"),
        ("train.ports", "edited"),
        ("train.peers", "service_gone"),
    }
    lab.apply("--refresh")
    assert lab.findings(code=0) == set()
    labels = k.pods()["train-0"]["metadata"]["labels"]
    assert k.pod("train-0") == kept and (labels["team"], labels["added"]) == ("vision", "by-others")

    k("patch", "pod", kept, "-p", '{"spec": {"activeDeadlineSeconds": 9999}}')
    smaller = '{"spec": {"containers": [{"name": "node", "resources": {"requests": {"cpu": "5m"}}}]}}'
    k("patch", "pod", k.pod("train-1"), "--subresource=resize", "-p", smaller)
    assert lab.findings() == {("train.node[0]", "edited"), ("train.node[1]", "resized")}

    # A job must not start again from nothing, on a new and empty volume.
    k("delete", "pods,persistentvolumeclaims", "--all")
    assert "Someone has deleted the claim of train.volume[/data]" in lab.apply(code=1).err
    assert lab.planned("--refresh")["train.volume[/data]"] == "create"
    lab.edit(num_nodes=1)
    lab.apply("--refresh")
    assert len(k.find("persistentvolumeclaims")) == 1
