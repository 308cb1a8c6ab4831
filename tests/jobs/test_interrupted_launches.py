"""A job whose launch the client did not see to its end may be running, and must not be started again."""

import sys

import pytest

from tests.support.faults import cut_launch
from tests.support.lab import eventually


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "said"), [("interrupt", "Job 1 goes on"), ("network", "SSH timed out")])
def test_a_job_that_was_not_seen_to_start_is_resumed(lab, fault, said):
    lab.spec(num_nodes=cut_launch.RANKS, detach=True, run="echo $SKYPILOT_INTERNAL_JOB_ID >> ~/starts; sleep 999")
    cut_short = lab.apply(wrapper=(sys.executable, "-P", cut_launch.__file__, fault), code=1)
    jobs = lab.sleepers(cut_launch.RANKS)
    lab.apply()
    assert [(lab.home(rank) / "starts").read_text() for rank in range(cut_launch.RANKS)] == ["1\n"] * cut_launch.RANKS
    assert (lab.node_processes("999"), lab.status()["job"]["status"]) == (jobs, "running")
    assert said in cut_short.err


def test_a_launch_that_one_node_refuses_stops_the_others_and_fails_the_job(lab):
    lab.spec(num_nodes=2, run="true")
    lab.apply()
    (folder,) = lab.home(1).glob(".muster/*/*/steps")
    (folder / "run-2").touch()  # where the step's folder would go
    lab.edit(run="sleep 999")
    assert "A node refused a step" in lab.apply(code=1).err
    assert lab.status()["job"]["status"] == "failed"
    eventually(lambda: not lab.node_processes("999"))
