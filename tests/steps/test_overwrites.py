"""What a run or a person has written on a node outlives a sync. The tests share two nodes."""

import os
import pty
import shutil

import pytest

pytestmark = pytest.mark.xdist_group("overwrites")

CONFLICT = "This would overwrite files that changed on a node"
SAVE = '[ "$MUSTER_NODE_RANK" = 1 ] || { mkdir -p out; echo "step $SKYPILOT_INTERNAL_JOB_ID" > out/last.ckpt; }'


@pytest.fixture
def lab(shared_lab):
    shutil.rmtree(shared_lab.project)
    shared_lab.env["MUSTER_STATE"] = str(shared_lab.root / "store")
    shared_lab.spec(num_nodes=2)
    shared_lab.apply("--allow-interrupt")
    shared_lab.homes = [folder / "root/home/muster" for folder in shared_lab.node_folders()]
    for home in shared_lab.homes:
        for folder in (home / "sky_workdir", *home.glob(".muster/*/*/overwritten")):
            shutil.rmtree(folder, ignore_errors=True)
    shared_lab.spec(num_nodes=2, workdir=".")
    return shared_lab


def on_nodes(lab, name):
    paths = [home / "sky_workdir" / name for home in lab.homes]
    return [path.read_text() if path.exists() else None for path in paths]


def copies(lab, name):
    return sorted(path.read_text() for home in lab.homes for path in home.glob(f".muster/*/*/overwritten/**/{name}"))


def fetch(lab, name):
    lab.write(name, on_nodes(lab, name)[0])


def test_a_newer_checkpoint_is_neither_overwritten_nor_deleted(lab):
    lab.write("train.py", "1")
    lab.edit(run=SAVE)
    lab.apply()
    fetch(lab, "out/last.ckpt")
    lab.shell("echo newer > out/last.ckpt", "--rank", "0")
    lab.write("train.py", "2")
    stored = lab.run("state", "pull", "train").out
    refused = lab.apply(code=1).err
    assert CONFLICT in refused and "Rank 0 has its own version of ~/sky_workdir/out/last.ckpt." in refused
    assert (on_nodes(lab, "out/last.ckpt"), on_nodes(lab, "train.py")) == (["newer\n", None], ["1", "1"])
    assert lab.run("state", "pull", "train").out == stored

    # Equal content is no conflict, and the file stays the node's own though no run touches it again.
    fetch(lab, "out/last.ckpt")
    lab.edit(run="true")
    lab.apply()
    assert on_nodes(lab, "out/last.ckpt") == ["newer\n", "newer\n"]
    shutil.rmtree(lab.project / "out")
    assert "keeps its own ~/sky_workdir/out/last.ckpt" in lab.apply().err
    assert (on_nodes(lab, "out/last.ckpt"), copies(lab, "last.ckpt")) == (["newer\n", None], [])


@pytest.mark.slow
def test_a_conflict_ends_no_job_and_a_checkpoint_saved_at_the_stop_is_kept(lab):
    job = f"save() {{ {SAVE}; }}; trap 'save; echo at the stop >> out/last.ckpt; exit' TERM; "
    lab.edit(run=job + "mkdir -p out; save; sleep 999 & wait")
    lab.apply("--detach")
    sleepers = lab.sleepers(2)
    lab.write("out/last.ckpt", "older")
    assert CONFLICT in lab.apply("--allow-interrupt", code=1).err
    assert lab.node_processes("999") == sleepers

    fetch(lab, "out/last.ckpt")
    lab.edit(run="true")
    # Rank 1 first makes the file as it stops, which is after the check.
    assert "Rank 1 has its own version" in lab.apply("--allow-interrupt", code=1).err
    saved = on_nodes(lab, "out/last.ckpt")
    assert [text.splitlines()[-1] for text in saved] == ["at the stop"] * 2
    lab.write(".skyignore", "out\n")
    lab.apply()
    assert on_nodes(lab, "out/last.ckpt") == saved


@pytest.mark.slow
def test_a_folder_that_cannot_become_a_file_ends_no_job(lab):
    lab.write("out/README", "sent")
    lab.edit(run="echo trained > out/last.ckpt; sleep 999")
    lab.apply("--detach")
    sleepers = lab.sleepers(2)
    shutil.rmtree(lab.project / "out")
    lab.write("out", "a file")
    assert "A path is in the way" in lab.apply("--allow-interrupt", "--detach", code=1).err
    assert lab.node_processes("999") == sleepers and on_nodes(lab, "out/README") == ["sent"] * 2


@pytest.mark.slow
def test_an_edit_over_ssh_needs_consent_and_a_copy_is_kept(lab):
    names = ["plain", "back\\slash and\nnew line", "becomes a link", "becomes a folder"]
    for name in names:
        lab.write(name, "sent")
    lab.apply()
    lab.run("ssh", "train", "--rank", "1", "--", 'for name in plain b*; do echo edited > "$name"; done')
    assert "plain" in lab.apply("--rerun", "sync", code=1).err
    lab.write("plain", "second")
    lab.write(names[1], "second")
    for name in names[2:]:
        (lab.project / name).unlink()
    (lab.project / names[2]).symlink_to("plain")
    lab.write(f"{names[3]}/inside", "second")
    lab.run("plan", "train.yaml", "--out", lab.root / "saved")
    assert CONFLICT in lab.run("apply", lab.root / "saved", code=1).err
    assert [on_nodes(lab, name) for name in names] == [["sent", "edited\n"]] * 4

    assert "Copies are in ~/.muster/" in lab.run("apply", lab.root / "saved", "--allow-overwrite").err
    assert [on_nodes(lab, name) for name in (*names[:3], f"{names[3]}/inside")] == [["second", "second"]] * 4
    assert [copies(lab, name) for name in names] == [["edited\n"]] * 4


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "code", "left"), [("n", 1, "edited\n"), ("y", 0, "second")])
def test_a_terminal_is_asked(lab, answer, code, left):
    lab.write("a", "first")
    lab.apply()
    (lab.homes[0] / "sky_workdir/a").write_text("edited\n")
    lab.write("a", "second")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"y\n{answer}\n".encode())
    said = lab.run("apply", "train.yaml", stdin=terminal, code=code).err
    os.close(keyboard), os.close(terminal)
    assert "Overwrite them" in said and on_nodes(lab, "a")[0] == left


@pytest.mark.slow
def test_what_setup_rewrote_is_replaced_with_a_copy_but_not_what_it_only_touched(lab):
    for name in ("uv.lock", "weights"):
        lab.write(name, "first")
    lab.edit(setup="echo by setup > uv.lock; chmod -R g+w .", run="echo trained > weights")
    lab.apply()
    lab.write("uv.lock", "second")
    lab.edit(run="cat weights")
    assert lab.apply().by_rank() == {0: ["trained"], 1: ["trained"]}
    assert copies(lab, "uv.lock") == ["by setup\n"] * 2
    lab.write("weights", "second")
    assert "own version of ~/sky_workdir/weights." in lab.apply(code=1).err


@pytest.mark.slow
def test_bytecode_that_a_run_compiled_anew_is_no_conflict(lab):
    lab.edit(run="cat lib/__pycache__/a.pyc; echo compiled there > lib/__pycache__/a.pyc")
    for text in ("first", "second"):
        lab.write("lib/__pycache__/a.pyc", f"{text}\n")
        assert lab.apply().by_rank() == {0: [text], 1: [text]}
    assert copies(lab, "a.pyc") == []


@pytest.mark.slow
def test_a_repair_undoes_a_persons_edit_and_an_images_file_is_no_conflict(lab):
    lab.write("a", "sent")
    lab.write("profile", "true\n")
    lab.edit(file_mounts={"~/.bashrc": "profile"})
    assert (lab.homes[0] / ".bashrc").exists()
    lab.apply()
    lab.shell("echo edited > a", "--rank", "0")
    lab.apply("--refresh")
    assert (on_nodes(lab, "a"), copies(lab, "a")) == (["sent", "sent"], ["edited\n"])


@pytest.mark.slow
def test_git_shows_the_applied_commit_whenever_a_script_starts(lab):
    def commit(tag, **keys):
        lab.edit(**keys)
        for words in (["add", "."], ["commit", "--allow-empty", "-m", tag], ["tag", "-a", tag, "-m", tag]):
            lab.git(*words)

    lab.git("init")
    commit("v1", run="git describe --dirty")
    assert lab.apply().by_rank() == {0: ["v1"], 1: ["v1"]}
    commit("v2", run="git describe --dirty; true")
    assert lab.planned() == {"train.run": "run"}
    assert lab.apply().by_rank() == {0: ["v2"], 1: ["v2"]}

    # A commit that changes no file, after the node has moved its branch and git here has packed everything.
    lab.shell("git -c user.name=job -c user.email=job@example.invalid commit -q --allow-empty -m 'on the node'")
    commit("v3")
    lab.git("gc")
    assert lab.planned() == {}
    assert lab.apply("--rerun", "run").by_rank() == {0: ["v3"], 1: ["v3"]}
    assert lab.planned() == {}

    # Nothing has changed here, where the branch is packed, but one node has committed and the other switched.
    lab.shell(
        "if [ $MUSTER_NODE_RANK = 0 ]; then git -c user.name=job -c user.email=job@example.invalid commit -q "
        "--allow-empty -m again; else git checkout -q -b mine v2; fi"
    )
    assert lab.apply("--rerun", "run").by_rank() == {0: ["v3"], 1: ["v3"]}


@pytest.mark.slow
def test_a_checkout_from_git_keeps_what_the_job_wrote_in_tracked_files(lab):
    origin = lab.project / "origin"

    def commit(**files):
        for name, text in files.items():
            lab.write(f"origin/{name}", text) if text else (origin / name).unlink()
        lab.git("add", ".", cwd=origin), lab.git("commit", "-m", "next", cwd=origin)
        for home in lab.homes:
            shutil.copytree(origin, home / "origin", dirs_exist_ok=True)

    lab.git("init", origin)
    commit(code="1", lock="1", weights="1", dropped="1")
    job = "echo trained | tee weights dropped > made"
    lab.spec(num_nodes=2, workdir={"url": "/home/muster/origin"}, setup="echo by setup > lock", run=job)
    lab.apply()
    commit(code="2", dropped=None, made="2")
    lab.edit(run="true")
    assert "own version of ~/sky_workdir/made, ~/sky_workdir/weights." in lab.apply("--rerun", "sync", code=1).err
    assert on_nodes(lab, "code") == ["1", "1"]
    lab.apply("--rerun", "sync", "--allow-overwrite")
    assert [on_nodes(lab, name)[1] for name in ("code", "weights", "made", "dropped")] == ["2", "1", "2", "trained\n"]
    assert copies(lab, "weights") == copies(lab, "made") == ["trained\n"] * 2

    # Git itself would remove a folder that is in a file's way, and a file in a folder's.
    lab.shell("mkdir -p out/best && echo trained > out/best/ckpt && echo trained > logs")
    commit(out="a file", **{"logs/README": "a folder"})
    assert "own version of ~/sky_workdir/logs, ~/sky_workdir/out/best/ckpt." in lab.apply("--rerun", "sync", code=1).err
    lab.apply("--rerun", "sync", "--allow-overwrite")
    assert on_nodes(lab, "out") == ["a file"] * 2 and copies(lab, "ckpt") == copies(lab, "logs") == ["trained\n"] * 2

    # What the checkout put there is muster's own.
    lab.write("code", "mounted")
    lab.edit(file_mounts={"code": "code"})
    lab.apply()
    assert on_nodes(lab, "code") == ["mounted"] * 2
