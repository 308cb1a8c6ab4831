"""A node records how its job ended, where that outlives the node."""

import pytest

from muster.stacks.local import records
from tests.nodes.test_autostop import UNTIL_TOLD, advance_clocks, await_exit, restart_agent
from tests.support.lab import eventually

pytestmark = pytest.mark.slow


def end_job_unseen(lab):
    node = lab.node(0)
    (lab.home(0) / "go").touch()
    eventually(lambda: records.recorded(node.folder))
    return node


def test_a_spot_job_is_recovered_if_it_was_cut_short_and_never_once_it_has_ended(lab):
    lab.spec(resources={"cloud": "local", "use_spot": True}, run=UNTIL_TOLD, detach=True)
    lab.apply()
    lab.node(0).delete()
    assert "Recovered" in lab.run("recover").err

    end_job_unseen(lab).delete()
    assert "job 2 succeeded" in lab.run("recover").err
    assert lab.node_folders() == []
    lab.run("destroy", "train", "-y")
    assert list(lab.root.glob("state/muster/local-records/*")) == []


def test_a_node_deletes_itself_at_autostop_and_its_failed_job_is_still_drift(lab):
    volumes = {"/data": {"size": 1}}
    lab.spec(resources={"cloud": "local", "autostop": 30}, volumes=volumes, run=f"{UNTIL_TOLD}; exit 3", detach=True)
    lab.apply()
    lab.edit(resources={"cloud": "local", "autostop": {"idle_minutes": 30, "down": True, "wait_for": "jobs"}})
    assert lab.planned() == {"train.node[0]": "update", "train.access": "update"}
    lab.apply()
    lab.shell("echo kept > /data/file")
    node = end_job_unseen(lab)
    await_exit(lab.home(0))
    advance_clocks([lab.home(0)], 31 * 60)
    restart_agent(lab, node)
    eventually(lambda: not node.folder.exists())

    assert {kind for _, kind in lab.findings()} == {"job_died"}
    status = lab.status()
    assert (status["autostopped"], status["job"]["status"]) == (True, "failed")
    lab.edit(run="cat /data/file", detach=False)
    assert lab.apply().by_rank() == {0: ["kept"]} and lab.node(0) != node
    assert lab.planned() == {}
