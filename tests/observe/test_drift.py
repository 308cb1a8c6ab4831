"""Drift on the nodes, and its repair. The clouds' own kinds are in their folders, and in the CI story."""

import json

import pytest

from tests.support.lab import eventually

SERVICE = "echo $$ >> ~/starts; echo result > output.txt; exec sleep 999"


def findings(lab, *words, code=2):
    return {(found["address"], found["kind"]) for found in lab.json("drift", *words, code=code)["findings"]}


def test_edits_are_found_and_mended_with_the_files_that_the_job_started_with(lab):
    for name in ("a b.py", "gone.py", "patched.py", "untouched.py"):
        lab.write(name, "as applied")
    lab.write("tool.sh", "", mode=0o755)
    (lab.project / "link").symlink_to("gone.py")
    lab.spec(
        num_nodes=2, workdir=".", detach=True, setup="echo by setup > patched.py; chmod +x untouched.py", run=SERVICE
    )
    lab.apply()
    assert "No drift in 1 cluster." in lab.run("drift").out

    lab.shell("echo by hand > 'a b.py'; rm gone.py; chmod -x tool.sh; ln -sf elsewhere link", "--rank", "1")
    lab.write("a b.py", "merged since, and held")
    stored = lab.run("state", "pull", "train").out
    (found,) = lab.json("drift", "train.yaml", code=2)["findings"]
    assert (found["address"], found["kind"]) == ("train.node[1]", "file_changed")
    assert found["actual"].replace("~/sky_workdir/", "") == "a b.py edited, gone.py gone, link edited, tool.sh edited"
    assert "file changed" in lab.run("drift", "--format", "markdown", code=2).out.replace("_", " ")
    assert lab.run("state", "pull", "train").out == stored

    assert lab.planned() == {} and lab.planned("--refresh") == {"train.sync": "sync"}
    assert "own version of ~/sky_workdir/a b.py" in lab.apply("--refresh", code=1).err  # it may be the job's doing
    lab.apply("--refresh", "--allow-overwrite")
    assert findings(lab, code=0) == set()
    assert [path.read_text() for path in lab.home(1).glob(".muster/*/*/overwritten/**/a b.py")] == ["by hand\n"]
    assert (
        lab.shell("cat 'a b.py'; echo; cat patched.py; wc -l < ~/starts", "--rank", "1").out
        == "as applied\nby setup\n1\n"
    )
    assert not any(
        b"as applied" in path.read_bytes() for path in (lab.project / ".muster").rglob("*") if path.is_file()
    )


@pytest.mark.slow
def test_a_dead_job_and_a_failing_check_are_repaired_and_a_node_out_of_reach_is_never_no_drift(lab):
    ready = [{"command": "date +%N; test ! -e /tmp/broken", "interval": "10ms"}]
    lab.spec(num_nodes=2, detach=True, ready=ready, run=SERVICE, envs={"MUSTER_SSH_TIMEOUT": 15})
    lab.apply()
    lab.sleepers(2)
    lab.shell("touch /tmp/broken ~/kept; kill $(cat ~/starts)", "--rank", "1")
    eventually(lambda: not lab.node_processes("999"))
    assert findings(lab) == {("train.node[1]", "not_ready"), ("train.run", "job_died")}
    assert {k: v for k, v in lab.planned("--refresh").items() if "node" in k} == {"train.node[1]": "restart"}
    lab.apply("--refresh")
    assert findings(lab, code=0) == set() and (lab.home(1) / "kept").exists()

    lab.edit(run="echo never applied")
    assert "Spec not applied" in lab.run("drift").err
    for keys in (lab.node(1).root / ".node/authorized_keys", lab.home(1) / ".ssh/authorized_keys"):
        keys.write_text("")
    blind = lab.run("drift", code=1)
    assert "Rank 1" in blind.err and "No drift" not in blind.out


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


def test_a_failed_setup_is_drift_a_stray_outlives_other_changes_and_a_cancelled_job_is_not_recovered(lab):
    lab.spec(resources={"cloud": "local", "use_spot": True}, num_nodes=2, setup="exit 1", run="sleep 999")
    lab.apply(code=1)
    (stray := lab.node_folders()[0].with_name("someones-copy")).mkdir()
    assert findings(lab) == {("train", "unfinished"), ("train.stray[someones-copy]", "stray")}
    lab.edit(setup="true", num_nodes=3)
    lab.apply("--detach")
    assert stray.exists()

    lab.node(1).delete()
    assert "is cancelled" in lab.run("cancel", "train").out
    assert "was cancelled" in lab.run("recover").err
    lab.run("destroy", "train", "-y")
    assert lab.node_folders() == []


@pytest.mark.slow
def test_autostop_waits_for_the_whole_cluster_and_the_next_change_starts_it_again(lab):
    resources = {"cloud": "local", "autostop": {"idle_minutes": 1, "wait_for": "jobs"}}
    # Each outlasts the limit on one node while the other idles: setup on the head, then the run on the worker.
    setup = "[[ $SKYPILOT_SETUP_NODE_RANK = 1 || -e ~/runs ]] || sleep 70"
    run = "[ $MUSTER_NODE_RANK = 0 ] || sleep 75; echo ran >> ~/runs"
    lab.spec(resources=resources, num_nodes=2, setup=setup, run=run)
    lab.apply("--detach")
    nodes = [lab.node(rank) for rank in (0, 1)]
    eventually((lab.home(1) / "runs").exists, seconds=300)
    assert all(node.endpoint() for node in nodes)
    eventually(lambda: not any(node.endpoint() for node in nodes), seconds=300)

    assert findings(lab, code=0) == set()
    assert (lab.status()["autostopped"], lab.status()["job"]["status"]) == (True, "ended")
    assert "No changes" in lab.apply().out and not any(node.endpoint() for node in nodes)
    lab.edit(ssh_keys=[], envs={"A": 1}, run="cat ~/runs")
    assert lab.apply().by_rank() == {0: ["ran"], 1: ["ran"]}

    for node in nodes:
        node.stop()
    assert findings(lab) == {("train.node[0]", "stopped"), ("train.node[1]", "stopped")}
