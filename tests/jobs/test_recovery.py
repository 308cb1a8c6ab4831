"""`recover` brings back a job that has lost a machine."""

import json

import pytest

from tests.support.lab import eventually


@pytest.mark.slow
def test_a_preempted_job_comes_back_at_its_ranks_with_its_files_and_its_task_id(lab):
    lab.write("code.txt", "as applied")
    run = "echo $SKYPILOT_TASK_ID $MUSTER_NODE_RANK $(cat code.txt) $TOKEN >> ~/runs; "
    run += "until [ -e ~/done ]; do sleep 0.2; done"
    lab.spec(resources={"cloud": "local", "use_spot": True}, num_nodes=3, workdir=".", secrets={"TOKEN": None}, run=run)
    lab.env["TOKEN"] = "hidden"
    lab.apply("--detach")
    assert "job 1 is running" in lab.run("recover").err
    task = lab.status()["job"]["id"]
    for name in ("train.yaml", "code.txt"):
        (lab.project / name).unlink()

    def runs(rank):
        return eventually(lambda: (lab.home(rank) / "runs").exists() and (lab.home(rank) / "runs").read_text())

    runs(2)
    lab.node(1).delete()
    assert "Out of retries" in lab.run("recover", "--budget", "0", code=1).err
    assert "Recovered" in lab.run("recover").err
    assert runs(1) == f"{task} 1 as applied hidden\n"
    eventually(lambda: runs(2) == f"{task} 2 as applied hidden\n" * 2)
    assert json.loads(lab.run("state", "pull", "train").out)["job"]["recoveries"] == 1

    # The job finishes with no one looking, and only then is a machine taken away.
    for rank in range(3):
        (lab.home(rank) / "done").touch()
    eventually(lambda: all(list(lab.home(rank).glob(".muster/*/*/steps/run-2/verdict")) for rank in range(3)))
    lab.node(0).delete()
    assert "job 2 succeeded" in lab.run("recover").err
    assert len(lab.node_folders()) == 2
