"""A folder of specs, planned as one."""

import shutil

import pytest

pytestmark = pytest.mark.slow


def write_spec(lab, file, name, **keys):
    lines = {"name": name, "resources": "{cloud: local}", "workdir": ".", **keys}
    return lab.write(f"clusters/{file}.yaml", "".join(f"{key}: {value}\n" for key, value in lines.items()))


def planned(lab, *words, **options):
    return {(c["address"], c["action"]) for c in lab.json("plan", "clusters", *words, **options)["resource_changes"]}


def test_clusters_go_side_by_side_and_only_a_deleted_file_of_this_project_destroys_one(lab):
    lab.env["MUSTER_STATE"] = str(lab.root / "store")
    lab.git("init")
    lab.git("remote", "add", "origin", "https://token@example.invalid/Team/ML.git")
    first = write_spec(lab, "first", "a", run="echo ran", protect="true")
    write_spec(lab, "second", "b", setup="exit 3")
    lab.git("add", ".")
    lab.git("commit", "-m", "two clusters")
    said = lab.run("apply", "clusters", "-y", code=1, env={"GITHUB_ACTOR": "someone"}).err
    assert "a: done, job succeeded" in said and "b: failed (Setup failed)" in said
    status, head = lab.status("a"), (lab.project / ".git/logs/HEAD").read_text().split()[1]
    assert status["commit"] == head and status["applied_by"].startswith("someone")
    assert "token" not in lab.run("state", "pull", "a").out

    second = write_spec(lab, "second", "b")
    first = first.rename(first.with_name("renamed.yaml"))
    assert planned(lab) == set()
    lab.run("apply", "clusters", "-y")

    second.unlink()
    lab.git("remote", "set-url", "origin", "git@example.invalid:team/another.git")
    assert planned(lab) == set()
    lab.git("remote", "set-url", "origin", "git@example.invalid:team/ml.git")
    assert planned(lab) == {("b.node[0]", "delete")}
    assert lab.json("plan", first)["resource_changes"] == []
    assert "b still exists" in lab.run("drift", "clusters").err
    broken = lab.write("clusters/broken.yaml", "run: [")
    assert "b.node" not in lab.run("plan", "clusters", code=1).all
    broken.unlink()
    assert "--allow-destroy" in lab.run("apply", "clusters", "-y", code=1).err
    assert "b is destroyed" in lab.run("apply", "clusters", "-y", "--allow-destroy").out

    shutil.rmtree(lab.project / "clusters")
    assert "Cluster is protected" in lab.run("plan", "clusters", code=1).err


def test_a_plan_is_stale_only_for_its_own_clusters_and_a_review_lets_other_commits_through(lab):
    write_spec(lab, "a", "a", run="cat data.txt")
    write_spec(lab, "b", "b", workdir="null", run="echo one")
    lab.write("data.txt", "old")
    lab.run("apply", "clusters", "-y")

    write_spec(lab, "a", "a", run="echo saved")
    lab.run("plan", "clusters", "--out", "saved.plan")
    lab.run("apply", "clusters/b.yaml", "-y", "--rerun", "run")
    assert "saved" in lab.run("apply", "saved.plan").out

    write_spec(lab, "a", "a", run="cat data.txt")
    lab.run("plan", "clusters", "--out", "reviewed.plan")
    lab.write("data.txt", "from another commit")
    for edit, said in (
        ({"run": "rm -r data"}, "changed since (run)"),
        ({"num_nodes": 2}, "a.node[1] (create) was not"),
    ):
        write_spec(lab, "a", "a", **{"run": "cat data.txt"} | edit)
        assert said in lab.run("apply", "clusters", "--reviewed", "reviewed.plan", code=1).err
    write_spec(lab, "a", "a", run="cat data.txt")
    assert "stale" in lab.run("apply", "reviewed.plan", code=1).err
    lab.run("stop", "b", "-y")
    applied = lab.run("apply", "clusters", "--reviewed", "reviewed.plan")
    assert "from another commit" in applied.out and "b had no changes in the review" in applied.err
    assert lab.status("b")["nodes"][0]["power"] == "stopped"
