"""A gang starts whole or holds nothing. These need a cluster with exactly four free H100s, on one node."""

import pytest

from muster.stacks.kubernetes import pod_status
from muster.stacks.kubernetes.pods import UNHELD_SECONDS
from muster.stacks.records import records_in
from tests.support.kubernetes.build import NO_SHELL
from tests.support.kubernetes.namespace import resources
from tests.support.lab import eventually, read_until

pytestmark = pytest.mark.rig
uses_gpus = pytest.mark.xdist_group("gpus")
GATE = "kueue.x-k8s.io/admission"


def running(k):
    return [host for host, pod in k.pods().items() if pod["status"]["phase"] == "Running"]


def config(**keys):
    return {"kubernetes": keys}


@uses_gpus
def test_three_nodes_of_two_gpus_among_four_show_the_reason_and_then_hold_nothing(lab, k):
    began = k.contents()
    lab.spec(resources=resources(accelerators="H100:2"), num_nodes=3, config=config(provision_timeout=8), run="true")
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    assert "pending: 0/" in read_until(applying, "Insufficient nvidia.com/gpu", stream="stderr")
    said = lab.finish(applying, code=1).err
    assert "After 8 s the gang was not whole" in said and "Insufficient nvidia.com/gpu" in said
    assert k.contents() == began and lab.json("status")["clusters"] == []

    # All four are free again, and a cluster that cannot grow keeps what it has.
    lab.edit(num_nodes=2, run="echo $SKYPILOT_NUM_GPUS_PER_NODE", config={})
    assert lab.apply().by_rank() == {0: ["2"], 1: ["2"]}
    before = k.uids()
    lab.edit(num_nodes=3, config=config(provision_timeout=1))
    assert "train.node[2] pending" in lab.apply(code=1).err
    assert k.uids() == before

    assert "optional ClusterRole" in lab.run("offers", "--cloud", "k8s", code=1).err
    k.allow_viewing()
    lab.write("muster.toml", "[kubernetes.pricing.accelerators]\nh100 = 2.5\n")
    lab.edit(num_nodes=1)
    lab.apply("--allow-destroy")
    assert lab.status()["hourly_cost"] == 5
    (offer,) = lab.json("offers", "--cloud", "kubernetes", "--gpus", "H100")["offers"]
    assert (offer["accelerators"], offer["free_gpus"], offer["hourly_cost"]) == ({"H100": 4}, 2, 10)
    lab.run("destroy", "train", "-y")
    assert k.contents() == began


@uses_gpus
def test_the_pods_of_a_killed_apply_give_their_gpus_back(lab, k):
    began = k.contents()
    lab.spec(resources=resources(accelerators="H100:3"), num_nodes=2, run="true")
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "Insufficient nvidia.com/gpu", stream="stderr")
    applying.kill()
    lab.finish(applying, code=None)
    age = f"until [ -s /.muster/pid ]; do sleep 0.1; done; echo $((EPOCHSECONDS - {UNHELD_SECONDS})) >/.muster/held"
    for _ in range(2):  # the second starts once the first has ended
        (host,) = eventually(lambda: running(k))
        k("exec", k.pod(host), "--", "bash", "-c", age)
        eventually(lambda host=host: host not in running(k))
    assert [pod["status"]["phase"] for pod in k.find("pods")] == ["Failed", "Failed"]
    lab.run("destroy", "train", "-y")
    assert k.contents() == began


@uses_gpus
def test_autostop_frees_the_gpus_with_no_client_and_the_next_change_brings_them_back(lab, k):
    began = k.contents()
    sidecar = {"name": "sidecar", "image": NO_SHELL}
    wanted = resources(accelerators="H100:2", autostop={"idle_minutes": 1, "down": True})
    pod = {"spec": {"containers": [{}, sidecar], "terminationGracePeriodSeconds": 1}}
    lab.spec(resources=wanted, num_nodes=2, run="echo one", config=config(pod_config=pod))
    lab.apply()
    assert lab.client_processes() == []
    # In place of a minute's wait: the timer looks again when its agent is restarted.
    age = "touch -d -2min ~/.muster/*/*/{active,env,steps/*,steps/*/exit}; pkill -KILL -x muster-agent; true"
    for host in ("train-1", "train-0"):
        k("exec", k.pod(host), "-c", "node", "--", "bash", "-c", age)
    eventually(lambda: [pod["status"]["phase"] for pod in k.find("pods")] == ["Succeeded"] * 2, seconds=240)
    assert all(" run-1 " in records_in(pod_status.termination_message(pod)) for pod in k.find("pods"))
    assert lab.findings(code=0) == set()
    assert "Nothing to recover" in lab.run("recover").err
    assert lab.status()["autostopped"] and lab.planned() == {}

    lab.edit(run="echo two")
    assert lab.apply().by_rank() == {0: ["two"], 1: ["two"]}
    assert len(k.find("pods")) == 2
    lab.run("destroy", "train", "-y")
    assert k.contents() == began


@uses_gpus
def test_a_cluster_that_fails_over_to_its_second_gpu_is_known_to_have_that(lab, k):
    k.allow_viewing()
    lab.spec(resources=resources(accelerators=["A100:4", "H100:1"]), run="echo $SKYPILOT_NUM_GPUS_PER_NODE")
    assert lab.apply().by_rank() == {0: ["1"]}
    assert lab.planned() == {}
    lab.run("destroy", "train", "-y")


def test_the_preflight_refuses_what_cannot_work_and_makes_nothing(lab, k):
    def refusal(**keys):
        lab.spec(**{"resources": resources(accelerators="H100:2"), "num_nodes": 2} | keys)
        return lab.apply(code=1).err

    began = k.contents()
    k.set_quota("requests.nvidia.com/gpu=3")  # which each pod alone would fit
    assert "This needs 4 more of requests.nvidia.com/gpu, and the quota team has 3 left of 3." in refusal()
    k("delete", "quota", "team")
    assert 'unknown field "spec.nodeSelecter"' in refusal(config=config(pod_config={"spec": {"nodeSelecter": {}}}))
    assert "has no claim called absent" in refusal(volumes={"/data": "absent"})
    alone = {"size": 1, "config": k.provide_volumes() | {"access_mode": "ReadWriteOnce"}}
    assert "is ReadWriteOnce, and 2 nodes would mount it" in refusal(volumes={"/data": alone})
    k.allow_viewing()
    assert "No node has A100:2. The nodes have H100:4." in refusal(resources=resources(accelerators="A100:2"))
    assert "no storage class fast" in refusal(volumes={"/data": {"size": 1, "config": {"storage_class_name": "fast"}}})
    k("patch", "role", "muster", "--type=json", "-p", '[{"op": "remove", "path": "/rules/1"}]')
    assert "this login may not: create pods/exec, get pods/exec." in refusal()
    assert k.contents() == began and lab.json("status")["clusters"] == []


def test_an_image_with_no_bash_is_named_at_once_and_leaves_nothing(lab, k):
    began = k.contents()
    lab.spec(resources=resources(NO_SHELL), num_nodes=2, config=config(provision_timeout=-1))
    assert f"{NO_SHELL} cannot be a node. The image has no bash on its PATH." in lab.apply(code=1).err
    assert k.contents() == began


def queued(lab, **keys):
    """Writes a spec for a queue. The test itself holds the gate that Kueue would."""
    pod = {"spec": {"schedulingGates": [{"name": GATE}]}}
    lab.spec(num_nodes=2, run="echo ran", config=config(kueue={"local_queue_name": "team"}, pod_config=pod), **keys)


def admit(k):
    for pod in k.find("pods"):
        k("patch", "pod", pod["metadata"]["name"], "--type=merge", "-p", '{"spec": {"schedulingGates": null}}')


def test_an_apply_can_leave_its_gang_in_a_queue_and_take_it_up_again(lab, k):
    queued(lab, resources=resources())
    assert "train.node[0], train.node[1] pending: the queue team has not admitted it" in lab.apply("-d").err
    one, other = (pod["metadata"] for pod in k.find("pods"))
    assert one["labels"]["kueue.x-k8s.io/queue-name"] == "team"
    assert one["labels"]["kueue.x-k8s.io/pod-group-name"] == other["labels"]["kueue.x-k8s.io/pod-group-name"]
    assert one["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "2"
    before = k.uids()
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "has not admitted it", stream="stderr")
    admit(k)
    assert lab.finish(applying).by_rank() == {0: ["ran"], 1: ["ran"]} and k.uids() == before


def test_a_recovery_that_waits_in_a_queue_uses_up_no_try(lab, k):
    queued(lab, resources=resources())
    lab.edit(num_nodes=1, run="sleep 999", detach=True)
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "has not admitted it", stream="stderr")
    admit(k)
    lab.finish(applying)
    k("delete", "pods", "--all")
    for _ in range(2):
        said = lab.run("recover", "--budget", "1").err
        assert "Not recovered yet" in said and "Recovered" not in said
    admit(k)
    eventually(lambda: running(k))
    assert "Recovered" in lab.run("recover", "--budget", "1").err


def test_an_admitted_pod_that_no_apply_takes_up_ends_even_if_drift_has_logged_in(lab, k):
    queued(lab, resources=resources())
    lab.edit(num_nodes=1)
    lab.apply("-d")
    admit(k)
    eventually(lambda: running(k))
    lab.run("drift", code=None)
    k("exec", k.pod("train-0"), "--", "bash", "-c", "test -e /.muster/ready && echo 0 >/.muster/held")
    eventually(lambda: not running(k))
    assert "No apply came back for it" in lab.run("drift", code=2).out


def test_a_gang_that_fails_after_its_admission_is_given_up(lab, k):
    queued(lab, resources=resources(NO_SHELL))
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "has not admitted it", stream="stderr")
    admit(k)
    assert "The image has no bash on its PATH. The new machines were given up." in lab.finish(applying, code=1).err
    assert k.find("pods") == []
