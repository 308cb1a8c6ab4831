"""Machines and clients that die."""

import subprocess
import sys

import pytest

from muster.stacks.local.node import LocalNode
from tests.support.lab import eventually, hold_file_lock, is_alive


def test_a_job_is_lost_with_its_machine_and_runs_again(lab):
    lab.spec(num_nodes=2, run="[[ -e ~/ran ]] && exit 0; touch ~/ran; sleep 999")
    applying = lab.start("apply", "train.yaml", "-y")
    lab.sleepers(2)
    lab.node(1).stop()
    assert "Rank 1 of train was lost" in lab.finish(applying, code=1).err
    assert not lab.node_processes("999")
    assert lab.planned("--refresh") == {"train.node[1]": "start", "train.run": "run"}
    assert "job 2 succeeded" in lab.apply().out


def test_with_no_client_the_workers_stop_when_the_head_stays_away(lab):
    lab.spec(num_nodes=2, detach=True, envs={"MUSTER_PEER_TIMEOUT": 1}, run="sleep 999")
    lab.apply()
    eventually(lambda: len(lab.node_processes("answer_peer")) >= 2 and len(lab.node_processes("999")) == 2)
    ranks = lab.node_processes("999")
    lab.node(0).stop()
    eventually(lambda: not any(map(is_alive, ranks)))
    assert lab.status()["job"]["status"] == "lost"


def test_stop_interrupts_a_service_and_start_brings_it_back(lab):
    lab.spec(detach=True, secrets={"IN_THE_FILE": "value"}, run="trap 'echo bye; exit' TERM; sleep 999 & wait")
    lab.apply()
    eventually(lambda: lab.node_processes("999"))
    assert "interrupts the running job" in lab.run("stop", "train", "-y").out
    assert lab.run("logs", "train").by_rank() == {0: ["bye"]}
    assert "job 2 running" in lab.run("start", "train", "-y").out
    eventually(lambda: lab.node_processes("999"))


def test_a_setup_that_a_reboot_cut_short_starts_again(lab):
    lab.spec(setup="[[ -e ~/began ]] || { touch ~/began; sleep 999; }; echo finished")
    applying = lab.start("apply", "train.yaml", "-y")
    eventually(lambda: lab.node_processes("999"))
    lab.node(0).stop()
    assert "Node is down" in lab.finish(applying, code=1).err
    assert lab.apply().by_rank() == {0: ["finished"]}


@pytest.mark.parametrize("then", ["apply", "destroy"])
def test_pulumi_dies_with_muster_and_the_next_command_converges(lab, then):
    lab.spec(num_nodes=6, run="echo ran")
    applying = lab.start("apply", "train.yaml", "-y")
    eventually(lab.node_folders)
    applying.kill()
    applying.wait()
    eventually(lambda: not lab.client_processes())
    lab.finish(applying, code=None)
    before = lab.node_processes()
    if then == "apply":
        assert lab.apply().by_rank() == {rank: ["ran"] for rank in range(6)}
        assert (len(lab.node_folders()), lab.planned()) == (6, {})
        assert not [*lab.project.rglob("*.attrs")]  # which a kill can leave empty, and the checkpoint unreadable
    lab.run("destroy", "train", "-y")
    assert not lab.node_folders()
    assert not any(map(is_alive, before))


def test_a_changed_host_key_is_final(lab):
    lab.spec(run="true")
    lab.apply()
    node = lab.node(0)
    node.stop()
    (node.root / ".node/host_key").unlink()
    assert "SSH host key changed" in lab.apply(code=1).err


def test_a_job_that_finished_before_an_outside_stop_does_not_run_again(lab):
    lab.spec(num_nodes=2, detach=True, run="echo ran >> ~/count")
    lab.apply()
    nodes = [LocalNode(folder) for folder in lab.node_folders()]
    eventually(lambda: all(list(node.root.glob("home/*/.muster/*/*/steps/run-1/exit")) for node in nodes))
    for node in nodes:
        node.stop()
    assert "job 1 succeeded" in lab.run("start", "train", "-y").out
    assert (lab.shell("cat ~/count").by_rank(), lab.planned()) == ({0: ["ran"], 1: ["ran"]}, {})


def test_start_never_runs_a_script_that_was_applied_while_stopped(lab):
    lab.write("f", "v1")
    lab.spec(workdir=".", run="echo one $(cat f)")
    lab.apply()
    lab.write("f", "v2")
    lab.edit(run="echo two $(cat f)", power="stopped")
    lab.apply()
    started = lab.run("start", "train", "-y")
    assert "An apply is still owed" in started.err and "job 1 succeeded" in started.out
    lab.edit(power="running")
    assert lab.apply().by_rank() == {0: ["two v2"]}


def test_a_muster_that_waits_for_anothers_download_of_the_tools_says_so(lab):
    tools = lab.root / "cache/muster/tools"
    tools.mkdir(parents=True)
    command = [sys.executable, "-c", "from muster.stacks import toolchain; toolchain.require('pulumi')"]
    with hold_file_lock(tools.with_suffix(".lock")):
        env = lab.env | {"XDG_CACHE_HOME": str(lab.root / "cache"), "PATH": ""}
        waiting = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        assert waiting.stderr.readline().startswith(b"Waiting for another muster")
        (tools / ".complete").touch()
    assert lab.finish(waiting).all == ""
