"""Waiting behind another user's job, with and without a client."""

import os
import re
import signal

import pytest

from tests.support.lab import eventually, read_until
from tests.support.slurm_jobs import UNTIL_GO, await_empty_queue, await_file, home, spec

pytestmark = pytest.mark.rig
FULL = "--nodes=4 --gpus-per-node=2 --time=60"


def test_a_detached_job_runs_once_when_its_turn_comes_and_frees_its_nodes(lab, rig):
    blocker = rig.occupy(FULL)
    lab.write("work/data.txt", "first")
    lab.env["TOKEN"] = "s3cret-Vq81x"
    run = "echo $(<data.txt) $(<prepared) $TOKEN; mkdir -p out; echo $SKYPILOT_NODE_RANK >>out/starts"
    keys = {"workdir": "work", "secrets": {"TOKEN": None}, "artifacts": {"out": "results"}}
    spec(lab, num_nodes=2, setup="echo $SKYPILOT_NODE_RANK >>prepared", run=run, ready=[{"command": "true"}], **keys)
    assert "is expected to start by" in lab.apply("--detach").err
    status = eventually(lambda: "(Resources)" in (found := lab.status())["nodes"][0]["pending"] and found)
    assert status["job"]["status"] == "waiting" and not status["unfinished"]
    assert lab.planned() == {} and lab.findings(code=0) == set()
    assert "has not started" in lab.run("logs", "train").err

    place = rig.queue(fields="%i")
    lab.write("work/data.txt", "second")
    lab.apply("--detach")
    assert rig.queue(fields="%i") == place
    assert not lab.client_processes()
    eventually(lambda: rig("ps -u alice -o comm=", "root", code=None) == "")

    rig(f"scancel {blocker}", "bob")
    await_empty_queue(rig)
    assert sorted((home(rig) / "sky_workdir/out/starts").read_text().split()) == ["0", "1"]
    assert lab.planned() == {}
    logs = lab.run("logs", "train").by_rank()
    assert logs.keys() == {0, 1} and all(line.startswith("second 0 1 ") for (line,) in logs.values())
    assert "s3cret" not in str(logs)
    assert [job["status"] for job in lab.json("jobs", "train")["jobs"]] == ["cancelled", "succeeded"]
    assert lab.planned() == {} and lab.findings(code=0) == set()
    lab.apply()
    assert (lab.project / "results/starts").exists() and rig.queue() == []


def test_an_interrupted_wait_keeps_its_place(lab, rig):
    blocker = rig.occupy(FULL)
    spec(lab, run="echo ran")
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "(Resources)", stream="stderr")
    os.kill(applying.pid, signal.SIGINT)
    assert "No longer following" in lab.finish(applying, code=None).err
    following = lab.start("logs", "train", "-f", bufsize=0)
    read_until(following, "(Resources)", stream="stderr")
    rig(f"scancel {blocker}", "bob")
    assert lab.finish(following).by_rank() == {0: ["ran"]}


def test_cancel_leaves_the_queue_and_drift_finds_what_scancel_has_ended(lab, rig):
    blocker = rig.occupy(FULL)
    spec(lab, run=f"touch up; {UNTIL_GO}")
    lab.apply("--detach")
    lab.run("cancel", "train")
    assert rig.queue() == [] and not [*home(rig).glob(".muster/orders/*/order")]

    rig(f"scancel {blocker}", "bob")
    lab.apply("--detach")
    await_file(rig, "up")
    assert 0 < lab.status()["nodes"][0]["time_left"] <= 1800 and "time left: " in lab.run("status").out
    assert lab.findings(code=0) == set()
    (job,) = rig.queue(fields="%i")
    rig(f"scontrol suspend {job}", "root")
    assert "suspended" in (status := lab.status())["nodes"][0]["pending"] and not status["unfinished"]
    assert "would interrupt a running job" in lab.apply("--rerun", "run", code=1).err
    rig(f"scontrol resume {job}; scancel {job}", "root")
    await_empty_queue(rig)
    (finding,) = lab.json("drift", code=2)["findings"]
    assert finding["kind"] == "terminated" and "Someone cancelled it" in finding["actual"]
    assert "Nothing to recover" in lab.run("recover").err and rig.queue() == []
    assert lab.planned()["train.node[0]"] == "create"


def test_a_failed_setup_frees_the_nodes_and_is_tried_again(lab, rig):
    spec(lab, num_nodes=2, setup="echo trying; [ $SKYPILOT_NODE_RANK = 0 ] || test -e ~/fixed", run="echo ran")
    lab.apply("--detach")
    await_empty_queue(rig)
    assert "could not start. Rank 1: setup exited 1" in lab.run("logs", "train").out
    assert lab.status()["setup"] == {"script": "setup", "status": "failed", "ranks": [1]}
    assert lab.run("logs", "train", "--setup").by_rank() == {0: ["trying"], 1: ["trying"]}
    assert re.search(r"Rank 1: setup exited 1.* Its last lines:\W+trying", lab.apply(code=1).err) and rig.queue() == []
    (home(rig) / "fixed").touch()
    assert lab.apply().by_rank() == {rank: ["trying", "ran"] for rank in range(2)}


def test_during_setup_a_cancel_ends_the_order_and_an_edit_takes_it_over(lab, rig):
    spec(lab, num_nodes=2, setup=f"echo $SKYPILOT_NODE_RANK >>setups; {UNTIL_GO}", run="echo old >>runs")
    lab.apply("--detach")
    await_file(rig, "setups")
    assert "setup of train is cancelled" in lab.run("cancel", "train").all
    await_empty_queue(rig)
    (home(rig) / "sky_workdir/setups").unlink()

    lab.apply("--detach")
    await_file(rig, "setups")
    lab.edit(run="echo new >>runs")
    applying = lab.start("apply", "train.yaml", "-y", "--allow-interrupt", bufsize=0)
    read_until(applying, "setup: started", stream="stderr")
    rig("touch go")
    lab.finish(applying)
    assert [(home(rig) / "sky_workdir" / name).read_text() for name in ("setups", "runs")] == ["0\n1\n", "new\nnew\n"]
    assert rig.queue() == [] and lab.planned() == {}
