"""Machines that die, vanish or come back as another, and what becomes of their scripts."""

import pytest

from tests.support.lab import eventually, is_alive


def test_a_job_is_lost_with_its_machine_and_runs_again(lab):
    lab.spec(num_nodes=2, run="[[ -e ~/ran ]] && exit 0; touch ~/ran; sleep 999")
    applying = lab.start("apply", "train.yaml", "-y")
    lab.sleepers(2)
    lab.node(1).stop()
    assert "Rank 1 of train was lost" in lab.finish(applying, code=1).err
    assert not lab.node_processes("999")
    assert lab.planned("--refresh") == {"train.node[1]": "start", "train.run": "run"}
    assert "job 2 succeeded" in lab.apply().out


@pytest.mark.slow
def test_with_no_client_the_workers_stop_when_the_head_stays_away(lab):
    lab.spec(num_nodes=2, detach=True, envs={"MUSTER_PEER_TIMEOUT": 1}, run="sleep 999")
    lab.apply()
    eventually(lambda: any(lab.node(1).root.glob("home/*/.muster/*/*/steps/run-*/met.*")))
    ranks = lab.sleepers(2)
    lab.node(0).stop()
    eventually(lambda: not any(map(is_alive, ranks)))
    assert lab.status()["job"]["status"] == "lost"


@pytest.mark.slow
def test_a_setup_that_a_reboot_cut_short_starts_again(lab):
    lab.spec(setup="[[ -e ~/began ]] || { touch ~/began; sleep 999; }; echo finished")
    applying = lab.start("apply", "train.yaml", "-y")
    eventually(lambda: lab.node_processes("999"))
    lab.node(0).stop()
    assert "Node is down" in lab.finish(applying, code=1).err
    assert lab.apply().by_rank() == {0: ["finished"]}


@pytest.mark.slow
def test_a_changed_host_key_is_final(lab):
    lab.spec(run="true")
    lab.apply()
    node = lab.node(0)
    node.stop()
    (node.root / ".node/host_key").unlink()
    assert "SSH host key changed" in lab.apply(code=1).err


@pytest.mark.slow
def test_a_machine_that_has_vanished_is_made_again_at_its_rank(lab):
    lab.spec(num_nodes=3, setup="echo new")
    lab.apply()
    lab.run("plan", "train.yaml", "--out", "saved")
    lab.node(1).delete()
    assert "stale" in lab.run("apply", "saved", code=1).err
    assert lab.planned() == {"train.node[1]": "create", "train.setup": "setup"}
    assert lab.apply().by_rank() == {1: ["new"]}
