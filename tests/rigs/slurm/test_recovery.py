"""A job that Slurm ends saves its work, and `recover` goes on from there."""

import pytest

from tests.support.lab import eventually, read_until
from tests.support.slurm_jobs import await_empty_queue, await_file, home, spec

pytestmark = pytest.mark.rig

# Rank 1 takes longer to save than a plain stop would give it. Both then exit 0, as many trainers do.
TRAIN = """
    checkpoint=saved-$SKYPILOT_TASK_ID-$SKYPILOT_NODE_RANK
    [ ! -e $checkpoint ] || exec echo resumed from $(<$checkpoint)
    trap 'sleep $((1 + SKYPILOT_NODE_RANK * 10)) && echo step 7 >$checkpoint; echo saved; exit 0' TERM
    echo training; touch up-$SKYPILOT_NODE_RANK
    sleep 999 & wait
"""
RESUMED = {rank: ["resumed from step 7"] for rank in range(2)}


def recovered(lab, rig):
    before = lab.status()["job"]
    assert before["status"] == "lost"
    assert "Submitted again" in lab.run("recover").err
    logs = lab.run("logs", "train", "-f").by_rank()
    await_empty_queue(rig)
    after = lab.status()["job"]
    assert (after["id"], after["number"], after["status"]) == (before["id"], 2, "succeeded")
    return logs


def test_a_job_that_meets_its_time_limit_resumes(lab, rig):
    lab.write("work/train.sh", TRAIN)
    spec(lab, num_nodes=2, workdir="work", run="bash train.sh", options={"time": "00:01:00"})
    lost = lab.apply(code=1)
    assert "It met its time limit" in lost.err and "muster recover train" in lost.err
    assert lost.out.count("] saved") == 2
    (lab.project / "work/train.sh").unlink()
    assert recovered(lab, rig) == RESUMED


def test_a_preempted_job_resumes_while_a_client_follows(lab, rig):
    spec(lab, "slurm/hpc/spot", "H100:2", num_nodes=2, run=TRAIN)
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "] training", times=2)
    rig("sbatch --nodes=4 --gpus-per-node=2 --output=/dev/null --wrap=true", "bob")
    lost = lab.finish(applying, code=1)
    assert "It was preempted" in lost.err and lost.out.count("] saved") == 2
    assert recovered(lab, rig) == RESUMED and lab.planned() == {}


def test_a_recovery_waits_for_the_job_that_is_still_saving(lab, rig):
    """Its tasks are srun's, and get Slurm's own TERM."""
    lab.write("work/train.sh", TRAIN.replace("SKYPILOT_NODE_RANK", "SLURM_PROCID"))
    run = "[ $SKYPILOT_NODE_RANK = 1 ] || srun bash train.sh"
    spec(lab, "slurm/hpc/requeue", "H100:2", num_nodes=2, workdir="work", run=run)
    lab.apply("--detach")
    await_file(rig, "up-*", 2)
    rig("sbatch --nodelist=n1 --gpus-per-node=2 --output=/dev/null --wrap=true", "bob")
    await_file(rig, "saved-*")
    assert recovered(lab, rig) == {0: 2 * RESUMED[0]}


def test_a_job_that_is_cancelled_under_a_client_stays_so_and_a_destroy_fetches_what_it_saves(lab, rig):
    rig("scontrol update partitionname=spot gracetime=60", "root")
    spec(lab, "slurm/hpc/spot", "H100:2", run="echo training; sleep 999", artifacts={"out": "results"})
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "] training")
    rig("scancel --me")
    assert "Someone cancelled it" in lab.finish(applying, code=1).err
    assert "Nothing to recover" in lab.run("recover").err

    lab.edit(run="mkdir out; trap 'sleep 5; echo late >out/saved' TERM; touch up; sleep 999 & wait")
    lab.apply("--detach")
    await_file(rig, "up")
    rig("sbatch --nodes=4 --gpus-per-node=2 --output=/dev/null --wrap=true", "bob")
    eventually(lambda: [*home(rig).glob(".muster/slurm/*/preempted")])
    lab.run("destroy", "train", "-y")
    assert (lab.project / "results/saved").read_text() == "late\n" and rig.queue() == []


def test_a_task_that_exits_0_as_soon_as_it_is_preempted_has_not_succeeded(lab, rig):
    spec(
        lab, "slurm/hpc/spot", "H100:2", run="""srun bash -c 'trap "exit 0" TERM; touch up; sleep 999 & wait' || true"""
    )
    lab.apply("--detach")
    await_file(rig, "up")
    (agent,) = home(rig).glob(".muster/*/node-*-h0/agent/*/start.py")
    agent.write_text(f"import time; time.sleep(2)\n{agent.read_text()}")  # as on a slow file system
    rig("sbatch --nodes=4 --gpus-per-node=2 --output=/dev/null --wrap=true", "bob")
    await_empty_queue(rig)
    assert lab.status()["job"]["status"] == "lost"
