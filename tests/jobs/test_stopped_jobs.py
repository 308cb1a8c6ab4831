"""A job whose machines stop: the exit status on the disk decides whether it runs again."""

import json

import pytest

from muster.stacks.local.node import LocalNode
from tests.support.lab import eventually, read_until
from tests.support.paused_pulumi import paused_at_pulumi

pytestmark = pytest.mark.slow
# Notes each start, and exits with the code that the test puts in ~/code.
JOB = """
trap 'echo saved a checkpoint; exit 0' TERM
rm -f ~/code
echo $SKYPILOT_INTERNAL_JOB_ID >> ~/starts
echo now at work
until [ -s ~/code ]; do sleep 0.1; done
exit $(cat ~/code)
"""


def starts(home):
    return (home / "starts").read_text().split() if (home / "starts").exists() else []


def await_start(homes, number):
    eventually(lambda: all(str(number) in starts(home) for home in homes))


def let_exit(lab, homes, codes):
    for home, code in zip(homes, codes, strict=True):
        (home / "code").write_text(str(code))
    lab.run("logs", "train", "-f")  # which waits for the end, and records nothing


def outcome(lab):
    job = lab.status()["job"]
    return job["number"], job["status"], job["failed_rank"], job["exit_code"]


def test_a_job_that_exits_while_its_machines_are_being_stopped_does_not_run_again(lab):
    lab.spec(num_nodes=2, detach=True, run=JOB)
    lab.apply()
    homes = [lab.home(0), lab.home(1)]
    await_start(homes, 1)
    with paused_at_pulumi(lab, "stop", "train", "-y"):
        let_exit(lab, homes, [0, 0])
    assert outcome(lab) == (1, "succeeded", None, 0)
    assert "job 1 succeeded" in lab.run("start", "train", "-y").out

    lab.apply("--rerun", "run")
    await_start(homes, 2)
    lab.edit(resources={"cloud": "local", "accelerators": "L4"})
    with paused_at_pulumi(lab, "apply", "train.yaml", "-y", "--allow-interrupt"):
        let_exit(lab, homes, [0, 0])
    assert (outcome(lab), lab.planned()) == ((2, "succeeded", None, 0), {})

    lab.apply("--rerun", "run")
    await_start(homes, 3)
    lab.edit(power="stopped")
    with paused_at_pulumi(lab, "apply", "train.yaml", "-y", "--allow-interrupt"):
        let_exit(lab, homes, [0, 7])
    assert "does not run again" in lab.run("start", "train", "-y").err
    assert outcome(lab) == (3, "failed", 1, 7)
    assert [starts(home) for home in homes] == [["1", "2", "3"]] * 2


def test_a_job_that_a_stop_cuts_short_is_stopped_though_it_exits_0_and_runs_again_at_the_start(lab):
    lab.spec(resources={"cloud": "local", "use_spot": True}, run=JOB)
    following = lab.start("apply", "train.yaml", "-y")
    read_until(following, "[rank 0] now at work")
    home = lab.home(0)
    assert "job 1 stopped" in lab.run("stop", "train", "-y").out
    assert "Job stopped" in lab.finish(following, code=1).err
    assert outcome(lab) == (1, "stopped", None, None)
    assert lab.run("logs", "train", "--status", code=1).out == "job 1 stopped\n"
    assert "job 1 was stopped" in lab.run("plan", "train.yaml").out
    assert lab.json("drift")["findings"] == []
    assert "Nothing to recover" in lab.run("recover").err

    lab.run("start", "train", "-y")
    await_start([home], 2)
    lab.run("stop", "train", "-y")
    assert "is cancelled" in lab.run("cancel", "train").out
    assert "saved a checkpoint" in lab.run("logs", "train").out
    assert "job 2 cancelled" in lab.run("start", "train", "-y").out
    assert starts(home) == ["1", "2"]


def test_after_a_stop_by_hand_or_by_autostop_the_disk_tells_how_the_job_ended(lab):
    lab.spec(resources={"cloud": "local", "autostop": 600}, detach=True, run=JOB)
    lab.apply()
    node, home = lab.node(0), lab.home(0)
    await_start([home], 1)
    let_exit(lab, [home], [3])
    node.stop()
    assert "Job 1 does not run again" in lab.run("start", "train", "-y").err
    assert outcome(lab) == (1, "failed", 0, 3)

    lab.apply()
    await_start([home], 2)
    node.stop()
    node.halt_marker.touch()  # as the timer leaves a node when `wait_for: none` makes it a time limit
    assert outcome(lab)[1] == "ended"
    lab.run("start", "train", "-y")
    assert outcome(lab) == (2, "stopped", None, None)
    assert lab.json("drift")["findings"] == []
    assert starts(home) == ["1", "2"]


def test_stop_interrupts_a_service_and_start_brings_it_back(lab):
    lab.spec(detach=True, secrets={"IN_THE_FILE": "value"}, run="trap 'echo bye; exit' TERM; sleep 999 & wait")
    lab.apply()
    eventually(lambda: lab.node_processes("999"))
    assert "interrupts the running job" in lab.run("stop", "train", "-y").out
    assert lab.run("logs", "train").by_rank() == {0: ["bye"]}
    assert "job 2 running" in lab.run("start", "train", "-y").out
    eventually(lambda: lab.node_processes("999"))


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
    assert "The last apply did not finish" in started.err and "job 1 succeeded" in started.out
    lab.edit(power="running")
    assert lab.apply().by_rank() == {0: ["two v2"]}


def test_a_setup_that_runs_without_the_job_does_not_get_the_last_jobs_id(lab):
    """It might clear that id's folder of checkpoints."""
    lab.spec(setup="echo setup $SKYPILOT_INTERNAL_JOB_ID", run="echo run $SKYPILOT_INTERNAL_JOB_ID")
    assert lab.apply().by_rank() == {0: ["setup 1", "run 1"]}
    document = lab.project / ".muster/clusters/train/state.json"
    state = json.loads(document.read_bytes())
    del state["machines"][0]["hosts"][0]["setup"]  # as when its container has gone
    document.write_text(json.dumps(state))
    assert lab.apply().by_rank() == {0: ["setup 2"]}
