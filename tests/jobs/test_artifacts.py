"""Results that come back when a job ends, and machines that go once those are safe."""

import psutil
import pytest

from tests.nodes.test_autostop import advance_clocks, await_fresh_idle_check, restart_agent
from tests.support.lab import eventually, hold_file_lock

ARTIFACTS = {"out/": "./results"}


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and not path.name.startswith(".muster"))
    return {str(path.relative_to(folder)): path.read_text().strip() for path in found}


def test_artifacts_come_from_every_rank_of_a_failed_job_and_never_cost_a_local_edit(lab):
    run = """
        mkdir -p out/step-1; cd out
        echo "model $MUSTER_NODE_RANK" > step-1/model; echo "loss $TRY" > metrics; ln -sfn step-1 latest
        ssh train-$((1 - MUSTER_NODE_RANK)) "until grep -qs $TRY sky_workdir/out/metrics; do sleep 0.05; done"
        [ $TRY = second ]
    """
    lab.write("train.sh", "true")
    lab.spec(num_nodes=2, workdir=".", artifacts=ARTIFACTS | {"absent": "./other"}, envs={"TRY": "first"}, run=run)
    failed, results = lab.apply(code=1), lab.project / "results"
    assert "Job failed" in failed.err and "has made no absent" in failed.err
    assert files_in(results) == {
        **{"rank-0/step-1/model": "model 0", "rank-0/metrics": "loss first"},
        **{"rank-1/step-1/model": "model 1", "rank-1/metrics": "loss first"},
    }
    assert (results / "rank-1/latest/model").read_text() == "model 1\n"

    (results / "rank-0/metrics").write_text("annotated")
    assert lab.planned() == {"train.run": "run"}  # as it failed; the results are in no step
    second = lab.apply("--env", "TRY=second")
    assert "2 files" in second.err and "has its own metrics" in second.err  # the models are as they were
    found = files_in(results)
    assert (found["rank-0/metrics"], found["rank-0/metrics.from-train"]) == ("annotated", "loss second")
    assert found["rank-1/metrics"] == "loss second"
    assert not (lab.home(0) / "sky_workdir/results").exists()
    assert "had --env TRY" in lab.run("plan", "train").err

    lab.shell("echo later > out/extra", "--rank", "1")
    assert "1 file" in lab.run("fetch", "train.yaml").err and files_in(results)["rank-1/extra"] == "later"

    # A submitted job's go to a folder of their own, at the latest before the machines go.
    lab.run("submit", "train", "-d", "--", "sh", "-c", "mkdir out; echo trial > out/metrics")
    lab.run("logs", "train", "-f")
    lab.run("destroy", "train", "-y")
    assert files_in(results)["job-3/metrics"] == "trial"


@pytest.mark.slow
def test_apply_down_in_ci_leaves_the_results_no_machine_an_empty_plan_and_the_logs(lab):
    lab.env["CI"] = "true"
    lab.write("train.sh", "mkdir -p out; echo trained | tee out/model; echo ran >> out/runs")
    lab.spec(workdir=".", artifacts=ARTIFACTS, setup="true", run="bash train.sh")
    results = lab.write("results", "a file is in the way")
    lab.write(".skyignore", "/results")
    refused = lab.apply("--down", code=1)
    assert "Cannot fetch the artifacts" in refused.err and "The machines stay" in refused.err
    assert lab.node(0).endpoint() and lab.planned("--down") == {"train.teardown": "teardown"}
    assert "The machines stay" in lab.run("destroy", "train", "-y", code=1).err

    results.unlink()
    lab.apply("--down")
    assert files_in(results) == {"model": "trained", "runs": "ran"}
    assert not lab.node_folders() and not lab.node_processes()
    assert lab.planned() == lab.planned("--down") == {} and lab.findings(code=0) == set()
    assert "No changes" in lab.apply().out and not lab.node_folders()
    assert lab.run("logs", "train").by_rank() == {0: ["trained"]}
    assert "is complete" in lab.run("start", "train", "-y", code=1).err

    lab.write("train.sh", "mkdir -p out; echo half > out/model; exit 7")
    assert "exited 7" in lab.apply("--down", code=1).err
    assert files_in(results)["model"] == "half" and not lab.node_folders() and lab.planned() == {}
    assert [job["status"] for job in lab.json("jobs", "train")["jobs"]] == ["succeeded", "failed"]
    assert lab.planned("--rerun", "run")["train.node[0]"] == "create"
    assert "train is destroyed" in lab.run("destroy", "train", "-y").out


@pytest.mark.slow
def test_with_no_client_the_machines_power_off_after_the_last_job_and_the_next_apply_finishes(lab):
    def await_exit(step):
        eventually(lambda: any(homes[0].glob(f".muster/*/*/steps/{step}/exit")))

    run = "mkdir -p out; echo ran >> out/runs; until [ -e ~/go ]; do sleep 0.05; done"
    lab.spec(num_nodes=2, artifacts=ARTIFACTS, teardown="on_success", run=run)
    lab.apply("--detach")
    nodes, homes = [lab.node(rank) for rank in (0, 1)], [lab.home(rank) for rank in (0, 1)]
    lab.run("submit", "train", "-d", "--", "sh", "-c", "until [ -e ~/evaluated ]; do sleep 0.05; done")
    for home in homes:
        (home / "go").touch()
    eventually(lambda: any(homes[0].glob(".muster/*/*/steps/run-1/verdict")))
    advance_clocks(homes, 3600)
    await_fresh_idle_check(lab, nodes[0])
    assert all(node.endpoint() for node in nodes)

    (homes[0] / "evaluated").touch()
    eventually(lambda: not any(homes[0].glob(".muster/*/*/queue/*")))
    await_exit("job-2-*")
    await_fresh_idle_check(lab, nodes[0])
    advance_clocks(homes, 60)
    restart_agent(lab, nodes[0])
    eventually(lambda: not any(node.endpoint() for node in nodes))

    assert "Run `muster start train`" in lab.run("destroy", "train", "-y", code=1).err
    lab.apply()
    assert files_in(lab.project / "results") == {"rank-0/runs": "ran", "rank-1/runs": "ran"}
    assert [job["status"] for job in lab.json("jobs", "train")["jobs"]] == ["succeeded", "succeeded"]
    assert not lab.node_folders() and lab.planned() == {}


@pytest.mark.slow
def test_a_job_that_ends_during_the_last_fetch_is_fetched_too_and_down_consents_to_nothing_else(lab):
    lab.spec(artifacts=ARTIFACTS, run="true")
    lab.apply()
    assert "would lose a disk" in lab.apply("--down", "--replace", "node[0]", code=1).err
    for wait in ("true", "until [ -e ~/go ]; do sleep 0.05; done"):
        lab.run("submit", "train", "-d", "--", "sh", "-c", f"{wait}; mkdir out; echo trial > out/score")
    lab.run("logs", "train", "--job", "2", "-f")
    record = lab.write("results/job-2/.muster-fetched", "")
    with hold_file_lock(record):
        applying = lab.start("apply", "train.yaml", "-y", "--down")
        eventually(lambda: str(record) in [file.path for file in psutil.Process(applying.pid).open_files()])
        (lab.home(0) / "go").touch()
        lab.run("logs", "train", "--job", "3", "-f")
    lab.finish(applying)
    assert files_in(lab.project / "results") == {"job-2/score": "trial", "job-3/score": "trial"}
    assert not lab.node_folders()
