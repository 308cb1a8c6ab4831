"""Clusters and a plan that the first release made, taken over by today's command.

Everything goes through the command, so that these tests hold whatever becomes of the code.
"""

import contextlib
import shutil
import subprocess

import pytest
import yaml

from tests.support.lab import MUSTER, Lab, read_until
from tests.support.paused_pulumi import paused_at_pulumi
from tests.support.release import check_runs_release, install_release

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("upgrade")]

HF_TOKEN = "hf_" + "madeUpMarker" * 3
GIT_TOKEN = "ghp_" + "madeUpMarker" * 3
WITH_TOKEN = ("--env", f"HF_TOKEN={HF_TOKEN}")
# Each script notes its start in ~/ledger. A job then waits until ~/finish exists.
SETUP = "echo setup >> ~/ledger"
TRAIN = """
echo "job $SKYPILOT_INTERNAL_JOB_ID with $HF_TOKEN" >> ~/ledger
mkdir -p out && echo "step $SKYPILOT_INTERNAL_JOB_ID" >> out/last.ckpt
echo training
until [ -e ~/finish ]; do
    if rm ~/speak 2>/dev/null; then echo still here; fi
    sleep 0.5
done
"""


class Project(Lab):
    """A git repository whose user works in its folder `ml`, where the default store then lies."""

    def __init__(self, root):
        super().__init__(root)
        self.command = MUSTER
        self.env["MUSTER_PASSPHRASE"] = "a made-up passphrase"
        self.other_store = ("--state", root / "other-store")
        self.saved_plan = root / "reviewed.plan"
        self.machines_before = {}

    def start(self, *words, env=None):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [self.command, *map(str, words)]
        return subprocess.Popen(command, cwd=self.project / "ml", env=self.env | (env or {}), **pipes)

    def describe(self, name, **keys):
        """Writes the cluster's spec, and a workdir whose .env only the repository's root ignores."""
        self.write(f"ml/{name}/train.sh", TRAIN)
        self.write(f"ml/{name}/.env", "WANDB_API_KEY=made-up-marker\n")
        task = {"resources": {"cloud": "local"}, "workdir": name, "envs": {"HF_TOKEN": None, "EPOCHS": 3}}
        self.write(f"ml/{name}.yaml", yaml.safe_dump(task | {"setup": SETUP, "run": "bash train.sh"} | keys))

    def on_nodes(self, name, script, *words):
        return self.run("exec", name, *words, "--", "bash", "-c", script)

    def await_job(self, name, number, *words):
        self.on_nodes(name, f"until grep -qs '^job {number} ' ~/ledger; do sleep 0.2; done", *words)

    def ledger(self, name, *words, rank=0):
        """The scripts that have started on a node. A job's line says whether it had the token."""
        script = f"sed 's/ with {HF_TOKEN}$//' ~/ledger"
        return self.on_nodes(name, script, "--rank", rank, *words).out.splitlines()

    def job(self, name, *words):
        job = self.json("status", name, *words)["clusters"][0]["job"]
        return job["number"], job["status"]

    def machines(self, name, *words):
        nodes = self.json("status", name, *words)["clusters"][0]["nodes"]
        return [(node["machine_id"], node["power"], node["address"]) for node in nodes]

    def scripts_and_machines_planned(self, name, *words):
        changes = self.json("plan", f"{name}.yaml", *WITH_TOKEN, *words)["resource_changes"]
        return {change["address"] for change in changes} - {f"{name}.sync", f"{name}.access"}

    def check_unchanged(self, name, *words):
        """Neither a plan nor an apply of the same spec finds a script to run or a machine to change."""
        assert self.scripts_and_machines_planned(name, *words) == set()
        self.run("apply", f"{name}.yaml", "-y", *WITH_TOKEN, *words)
        assert self.machines(name, *words) == self.machines_before[name]

    def destroy(self, name, *words):
        folders = {machine_id for machine_id, _, _ in self.machines(name, *words)}
        assert folders and folders <= set(map(str, self.node_folders()))
        self.run("destroy", name, "-y", *words)
        assert folders.isdisjoint(map(str, self.node_folders()))
        assert name not in [cluster["name"] for cluster in self.json("status", *words)["clusters"]]


def make_clusters(project):
    project.write(".gitignore", ".env\n")
    project.git("init")
    project.git("remote", "add", "origin", f"https://x-access-token:{GIT_TOKEN}@git.example.invalid/acme/ml.git")
    project.describe("finished", setup=f"{SETUP}; touch ~/finish")
    project.describe("fresh", setup=f"{SETUP}; touch ~/finish")
    for name in ("stopped", "interrupted", "moved"):
        project.describe(name, detach=True)
    project.describe("running", detach=True, num_nodes=2, workdir="..", run="bash ml/running/train.sh")
    project.git("add", ".")
    project.git("commit", "-m", "Train")
    check_runs_release(project)

    project.run("apply", "finished.yaml", "stopped.yaml", "interrupted.yaml", "moved.yaml", "-y", *WITH_TOKEN)
    project.run("state", "push", "moved", "--state", ".muster", "--to", project.other_store[1])
    project.await_job("interrupted", 1)
    project.run("stop", "interrupted", "-y")
    project.describe("stopped", detach=True, power="stopped")
    with paused_at_pulumi(project, "apply", "stopped.yaml", "-y", "--allow-interrupt", *WITH_TOKEN):
        project.on_nodes("stopped", "touch ~/finish")
        project.run("logs", "stopped", "-f")
    assert project.job("stopped") == (1, "lost")  # though it exited 0 first
    project.run("plan", "interrupted.yaml", "fresh.yaml", "--out", project.saved_plan, *WITH_TOKEN)
    project.run("apply", "running.yaml", "-y", *WITH_TOKEN)
    project.await_job("running", 1)
    project.machines_before = {name: project.machines(name) for name in ("finished", "running", "stopped")}
    project.machines_before["moved"] = project.machines("moved", *project.other_store)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """What the release has left, once it is uninstalled. Each test has clusters of its own."""
    installation = tmp_path_factory.mktemp("release")
    with contextlib.closing(Project(tmp_path_factory.mktemp("upgrade"))) as project:
        project.command = install_release(installation)
        make_clusters(project)
        shutil.rmtree(installation)
        project.command = MUSTER
        yield project


def follow_and_cancel(project, name, *words):
    following = project.start("logs", name, "-f", "--rank", 0, *words)
    read_until(following, "training")
    project.on_nodes(name, "touch ~/speak", *words)
    read_until(following, "still here")
    assert project.job(name, *words) == (1, "running")
    assert f"Job 1 of {name} is cancelled" in project.run("cancel", name, *words).out
    project.finish(following)
    assert project.job(name, *words) == (1, "cancelled")


def test_a_running_job_goes_on_and_can_be_followed_and_cancelled(project):
    def stored():
        files = (project.project / "ml/.muster/clusters/running").rglob("*.json")
        return "".join(file.read_text() for file in files)

    assert HF_TOKEN in stored() and HF_TOKEN not in project.run("state", "pull", "running").out
    assert project.on_nodes("running", "echo $HF_TOKEN", "--rank", 0).out == "***\n"
    project.check_unchanged("running")
    assert HF_TOKEN not in stored()
    assert project.json("drift", "running")["findings"] == []
    project.write("ml/running/model.py", "an edit, which a detached job does not get")
    project.check_unchanged("running")
    follow_and_cancel(project, "running")
    assert [project.ledger("running", rank=rank) for rank in (0, 1)] == [["setup", "job 1"]] * 2
    project.destroy("running")


def test_a_finished_cluster_runs_nothing_until_an_edit_and_keeps_its_checkpoint(project):
    project.check_unchanged("finished")
    assert project.run("logs", "finished", "-f").by_rank() == {0: ["training"]}
    assert "no running job" in project.run("cancel", "finished").out
    assert (project.job("finished"), project.ledger("finished")) == ((1, "succeeded"), ["setup", "job 1"])

    project.write("ml/finished/train.sh", TRAIN + "cat out/last.ckpt\n")
    assert project.scripts_and_machines_planned("finished") == {"finished.setup", "finished.run"}
    assert project.run("apply", "finished.yaml", "-y", *WITH_TOKEN).by_rank() == {0: ["training", "step 1", "step 2"]}
    assert project.ledger("finished") == ["setup", "job 1", "setup", "job 2"]
    project.check_unchanged("finished")
    project.destroy("finished")


def test_a_stopped_cluster_starts_without_repeating_the_job_that_had_finished(project):
    project.check_unchanged("stopped")
    assert project.run("logs", "stopped", "-f").by_rank() == {0: ["training"]}
    project.run("start", "stopped", "-y")
    assert (project.job("stopped"), project.ledger("stopped")) == ((1, "succeeded"), ["setup", "job 1"])
    assert "no running job" in project.run("cancel", "stopped").out
    project.destroy("stopped")


def test_a_saved_plan_starts_one_cluster_and_makes_another(project):
    assert project.job("interrupted") == (1, "stopped")
    shown = {change["address"] for change in project.json("show", project.saved_plan)["resource_changes"]}
    assert {"interrupted.node[0]", "interrupted.run", "fresh.node[0]", "fresh.setup", "fresh.run"} <= shown
    project.run("apply", project.saved_plan)
    project.await_job("interrupted", 2)
    assert project.ledger("interrupted") == ["setup", "job 1", "job 2"]
    assert (project.job("fresh"), project.ledger("fresh")) == ((1, "succeeded"), ["setup", "job 1"])
    assert "is cancelled" in project.run("cancel", "interrupted").out
    for name in ("interrupted", "fresh"):
        assert project.scripts_and_machines_planned(name) == set()
        project.destroy(name)


def test_a_moved_cluster_is_found_in_its_new_store_alone(project):
    store = project.other_store
    assert str(store[1]) in project.run("plan", "moved.yaml", *WITH_TOKEN, code=1).err
    project.check_unchanged("moved", *store)
    follow_and_cancel(project, "moved", *store)
    assert project.ledger("moved", *store) == ["setup", "job 1"]
    project.destroy("moved", *store)
