"""What reaches a node's disk. The tests share one node, and each starts from an empty project."""

import os
import random
import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.xdist_group("sync")


@pytest.fixture
def lab(shared_lab):
    shutil.rmtree(shared_lab.project)
    shared_lab.env["MUSTER_STATE"] = str(shared_lab.root / "store")
    shared_lab.spec()
    shared_lab.apply()
    shutil.rmtree(shared_lab.home(0) / "sky_workdir", ignore_errors=True)
    shared_lab.spec(workdir=".")
    return shared_lab


def workdir(lab):
    return lab.home(0) / "sky_workdir"


@pytest.mark.slow
def test_a_second_plan_is_empty_from_any_clone(lab):
    lab.write("a.py", "1", mode=0o644)
    lab.write(".gitignore", "saved\n")
    lab.edit(setup="true", run="git log --format=%s")
    (lab.project / "empty").mkdir()
    for words in (["init"], ["add", "."], ["commit", "-m", "first"]):
        lab.git(*words)
    assert lab.apply().by_rank() == {0: ["first"]}
    lab.run("plan", "train.yaml", "--rerun", "run", "--out", "saved")

    lab.git("commit", "--allow-empty", "-m", "second")
    clone = lab.root / "clone"
    lab.git("clone", lab.project, clone)
    (clone / "a.py").chmod(0o664)
    os.utime(clone / "a.py", (1, 1))
    for folder in (lab.project, clone):
        assert lab.run("plan", "train.yaml", "--detailed-exitcode", cwd=folder).all == "No changes.\n"
    lab.run("apply", lab.project / "saved", cwd=clone)
    lab.shell("git -c user.name=job -c user.email=job@example.invalid commit -q --allow-empty -m 'on the node'")
    assert lab.json("drift", "train")["findings"] == []
    (clone / "a.py").chmod(0o755)
    assert "train.sync" in lab.planned(cwd=clone)
    assert "Planned from another folder" in lab.run("plan", "../train.yaml", cwd=lab.project / "empty").err


def test_editing_run_plans_the_run_alone_and_starts_no_pulumi(lab):
    lab.edit(setup="true", run="echo 1")
    lab.apply()
    lab.edit(run="echo 2")
    assert lab.planned() == {"train.run": "run"}
    result = lab.apply(env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.by_rank() == {0: ["2"]}
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.err.splitlines()}
    assert "paramiko" in imported and not any(package.startswith("pulumi") for package in imported)


def test_editing_one_file_sends_that_file_alone(lab):
    for name in ("a.py", "b.py", "deep/c.py"):
        lab.write(name, "1")
    lab.apply()
    before = {path: path.stat().st_ctime_ns for path in workdir(lab).rglob("*.*")}
    lab.write("b.py", "2")
    (sync,) = lab.json("plan", "train.yaml")["resource_changes"]
    assert sync["change"]["after"] == {"files": 3, "added": [], "changed": ["~/sky_workdir/b.py"], "removed": []}
    assert "sync: 1 file sent" in lab.apply().err
    assert [path.name for path in before if path.stat().st_ctime_ns != before[path]] == ["b.py"]
    assert (workdir(lab) / "b.py").read_text() == "2"


def test_modes_links_empty_folders_and_odd_names_arrive(lab):
    odd = ["with space", 'it\'s "q"', "-rf", "new\nline", "$(touch pwned)", "данные/表.txt", "l" * 200]
    for name in odd:
        lab.write(name, name)
    lab.write("run.sh", "", mode=0o750)
    lab.write("private", "", mode=0o400)
    lab.write(".gitignore", "*.log\n")
    lab.write("x.log", "")
    (lab.project / "empty").mkdir()
    (lab.project / "link").symlink_to("./run.sh")
    lab.apply()
    there = workdir(lab)
    assert [(there / name).read_text() for name in odd] == odd
    assert [(there / name).stat().st_mode & 0o777 for name in ("run.sh", "private")] == [0o750, 0o400]
    assert (os.readlink(there / "link"), (there / "empty").is_dir()) == ("./run.sh", True)  # noqa: PTH115
    assert {path.name for path in lab.project.iterdir()} - {path.name for path in there.iterdir()} == {"x.log"}
    for name in odd:
        (lab.project / name).unlink()
    lab.apply()
    assert not any((there / name).exists() for name in odd)


def test_sync_removes_only_what_it_put_there(lab):
    for name in ("gone/a", "mixed/a", "to-folder", "to-file/a"):
        lab.write(name, "")
    lab.apply()
    lab.shell("echo result > mixed/out")
    for name in ("gone", "mixed", "to-file"):
        shutil.rmtree(lab.project / name)
    (lab.project / "to-folder").unlink()
    lab.write("to-folder/a", "")
    lab.write("to-file", "")
    lab.apply()
    left = {str(path.relative_to(workdir(lab))) for path in workdir(lab).rglob("*")}
    assert left == {"train.yaml", "mixed", "mixed/out", "to-folder", "to-folder/a", "to-file"}


@pytest.mark.slow
def test_edits_from_two_machines_leave_the_node_with_just_the_last_tree(lab):
    """The node's record grows by changes, and a machine remembers only the record that it last sent."""
    chance = random.Random(1)
    elsewhere = {"XDG_CACHE_HOME": str(lab.root / "other-cache")}
    for turn in range(8):
        for number in chance.sample(range(12), 3 if turn else 12):
            file = lab.project / f"f{number}"
            file.unlink() if file.exists() and chance.random() < 0.5 else file.write_text(str(turn))
        lab.apply(env=elsewhere if turn in (2, 3, 6) else None)
        here, there = ({path.name: path.read_text() for path in at.glob("f*")} for at in (lab.project, workdir(lab)))
        assert there == here


@pytest.mark.slow
def test_a_file_that_a_failed_sync_removed_comes_back_with_the_old_tree(lab):
    lab.write("a", "1")
    lab.write("b/c", "")
    lab.edit(run="trap 'touch b/result; exit' TERM; sleep 999 & wait")  # after apply has looked
    lab.apply("--detach")
    lab.sleepers(1)
    lab.edit(run="true")
    shutil.rmtree(lab.project / "b")
    (lab.project / "a").rename(lab.project / "b")
    assert "in the way" in lab.apply("--allow-interrupt", code=1).err
    assert not (workdir(lab) / "a").exists()
    (lab.project / "b").rename(lab.project / "a")
    lab.apply()
    assert (workdir(lab) / "a").read_text() == "1"


@pytest.mark.slow
def test_an_absolute_mount_stays_inside_the_node(lab):
    lab.write("data.txt", "inside")
    lab.spec(file_mounts={"/sky_data": ".", "/new/deep/one": "data.txt"}, run="cat /sky_data/data.txt /new/deep/one")
    assert lab.apply().by_rank() == {0: ["insideinside"]}
    assert not Path("/sky_data").exists()


@pytest.mark.slow
def test_results_where_a_dead_link_was_are_kept_and_named(lab):
    (lab.project / "out").symlink_to("/elsewhere")
    assert "A link leaves the synced tree" in lab.run("plan", "train.yaml").err
    lab.apply()
    lab.shell("rm out; mkdir out; echo result > out/r")
    (lab.project / "out").unlink()
    (lab.project / "out").symlink_to("/other")
    assert "/home/muster/sky_workdir/out was not put there by muster" in lab.apply(code=1).err
    assert (workdir(lab) / "out/r").read_text() == "result\n"
    assert lab.planned() == {"train.sync": "sync"}
    lab.shell("mv out results")
    lab.apply()
    assert lab.planned() == {}


@pytest.mark.slow
def test_a_link_on_the_node_does_not_lead_a_sync_out_of_its_mount(lab):
    lab.write("sub/a", "1")
    lab.write("sub/b", "1")
    lab.apply()
    lab.shell("mv sub ~/outside; ln -s ~/outside sub")
    lab.write("sub/a", "2")
    (lab.project / "sub/b").unlink()
    assert "in the way" in lab.apply(code=1).err
    assert lab.shell("cat ~/outside/*").out == "11"


def test_a_saved_plan_is_refused_after_the_state_or_a_file_has_changed(lab):
    lab.write("a", "1")
    lab.edit(run="cat a")
    lab.run("plan", "train.yaml", "--out", "saved.json")
    lab.write("a", "2")
    assert "files that train syncs have changed" in lab.run("apply", "saved.json", code=1).err
    lab.write("a", "1")
    lab.edit(run="echo not reviewed")
    assert lab.run("apply", "saved.json").by_rank() == {0: ["1"]}
    assert "state of train" in lab.run("apply", "saved.json", code=1).err


@pytest.mark.slow
def test_a_name_belongs_to_the_file_that_it_came_from(lab):
    lab.write("other.yaml", "name: train\nresources: {cloud: local}\n")
    for command in ("plan", "destroy"):
        assert "applied from train.yaml" in lab.run(command, "other.yaml", code=1).err
    lab.run("plan", "other.yaml", "-c", "train")
    another_project = lab.write("elsewhere/train.yaml", "name: bob\n").parent
    assert "has no cluster from train.yaml" in lab.run("destroy", "train.yaml", "-y", cwd=another_project, code=1).err
    (lab.project / "train.yaml").unlink()
    assert lab.run("plan", "other.yaml").out == "No changes.\n"


def test_a_mounted_folder_becomes_a_file_and_a_folder_again(lab):
    lab.write("a/deep/x", "inside")
    lab.write("b/y", "")
    lab.spec(file_mounts={"~/a": "./a", "~/a/inner/b": "./b"})
    lab.apply()
    there = lab.home(0) / "a"
    shutil.rmtree(lab.project / "a")
    lab.write("a", "a file")
    lab.spec(file_mounts={"~/a": "./a"})
    (there / "deep/result").touch()
    assert "/home/muster/a was not put there by muster" in lab.apply(code=1).err
    (there / "deep/result").unlink()
    lab.apply()
    assert there.read_text() == "a file"

    (lab.project / "a").unlink()
    (lab.project / "a").mkdir()
    there.write_text("edited")
    assert "own version of ~/a." in lab.apply(code=1).err
    there.write_text("a file")
    lab.apply()
    assert list(there.iterdir()) == []

    (lab.project / "a").rmdir()
    lab.write("a", "a file again")
    lab.apply()
    assert there.read_text() == "a file again"
