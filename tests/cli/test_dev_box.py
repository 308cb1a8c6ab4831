"""sync, cp and the entries of ssh-config, on two nodes that the tests share."""

import contextlib
import json
import signal
import subprocess

import psutil
import pytest

from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from tests.support.lab import command_line, eventually, read_until

pytestmark = pytest.mark.xdist_group("dev-box")
SECRETS = {"TOKEN": "a-long-enough-secret", "MUSTER_PASSPHRASE": "sesame"}
SPEC = {
    "num_nodes": 2,
    "workdir": "code",
    "artifacts": {"out/": "code/fetched"},
    "secrets": {"TOKEN": None},
    "setup": "echo setup >> ~/ledger",
    "run": "echo run >> ~/ledger; echo started; sleep 999",
}


@pytest.fixture(scope="module")
def lab(shared_lab):
    shared_lab.env["MUSTER_PASSPHRASE"] = SECRETS["MUSTER_PASSPHRASE"]
    shared_lab.write("code/model.py", "first")
    shared_lab.spec(**SPEC)
    shared_lab.apply("--detach", env=SECRETS)
    shared_lab.sleepers(2)
    return shared_lab


def on_nodes(lab, name):
    with contextlib.suppress(FileNotFoundError):
        return {(lab.home(rank) / "sky_workdir" / name).read_text() for rank in (0, 1)}


def test_sync_sends_the_files_and_leaves_the_rest_to_the_next_apply(lab):
    job = lab.node_processes("999")
    lab.write("code/model.py", "second")
    lab.write("code/fetched/result", "never sent back")
    lab.edit(envs={"NEW": "1"}, protect=True)
    behind = lab.run("exec", "train.yaml", "--ranks", "0", "--", "cat", "model.py")
    assert behind.out == "first" and "model.py" in behind.err and "muster sync train" in behind.err

    assert "running job" in lab.run("sync", "train", cwd=lab.project / "code").err
    assert on_nodes(lab, "model.py") == {"second"} and lab.node_processes("999") == job
    assert not (lab.home(0) / "sky_workdir/fetched").exists()
    assert (lab.home(0) / "ledger").read_text() == "setup\nrun\n"
    following = lab.start("logs", "train", "-f", bufsize=0)
    read_until(following, "started")
    following.send_signal(signal.SIGINT)
    said = lab.finish(following, code=1).err
    assert "goes on" in said and "error" not in said
    assert lab.planned() == {"train.setup": "setup", "train.run": "run", "train.settings": "update"}
    failed = lab.run("exec", "tr*", "--ranks", "0", "--", "ls | head", code=1)
    assert "sh -c 'ls | head'" in failed.err and "behind" not in failed.err


def test_sync_refuses_other_mounts_and_a_project_that_is_not_here(lab):
    lab.spec(**SPEC | {"workdir": "."})
    assert "The mounts have changed" in lab.run("sync", "train.yaml", code=1).err
    lab.spec(**SPEC)
    elsewhere = lab.run("sync", "train", "--state", lab.project / ".muster", cwd=lab.root / "home", code=1)
    assert "Its files are not here" in elsewhere.err


def test_watch_outlasts_a_conflict_a_lock_a_broken_spec_and_a_dropped_connection(lab, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", lab.env["XDG_STATE_HOME"])
    watching = lab.start("sync", "train.yaml", "--watch", bufsize=0)
    read_until(watching, "Watching", stream="stderr")

    def arrives(text):
        eventually(lambda: on_nodes(lab, "model.py") == {text})

    (lab.home(1) / "sky_workdir/model.py").write_text("the node's own")
    lab.write("code/model.py", "third")
    read_until(watching, "--allow-overwrite", stream="stderr")
    assert on_nodes(lab, "model.py") == {"second", "the node's own"}
    (lab.home(1) / "sky_workdir/model.py").write_text("second")
    read_until(watching, "sync: ", stream="stderr")
    arrives("third")

    with Transaction(Store(str(lab.project / ".muster")), "train", "apply"):
        lab.write("code/model.py", "fourth")
        read_until(watching, "Cluster is locked", stream="stderr")
    arrives("fourth")

    lab.write("train.yaml", "run: [")
    read_until(watching, "train.yaml", stream="stderr")
    for login in (process for process in lab.node_processes() if "@notty" in command_line(process)):
        with contextlib.suppress(psutil.NoSuchProcess):
            login.kill()
    lab.write("code/.model.py.tmp", "fifth").replace(lab.project / "code/model.py")
    lab.spec(**SPEC)
    read_until(watching, "sync: ", stream="stderr")
    arrives("fifth")

    watching.send_signal(signal.SIGINT)
    assert "error" not in lab.finish(watching).err
    assert not (lab.project / ".muster/clusters/train/lock.json").exists()


def test_a_second_copy_updates_the_first(lab):
    for text in ("old", "new"):
        (lab.project / "data/sub/kept").unlink(missing_ok=True)
        lab.write("data/sub/kept", text, mode=0o444)
        lab.run("cp", "data", "train.yaml:out", "--ranks", "all")
        (lab.home(1) / "out/own").write_text(text)
        lab.run("cp", "train:out", "results", "--ranks", "0,1")
    results = lab.project / "results"
    found = {str(path.relative_to(results)): path.read_text() for path in results.rglob("*") if path.is_file()}
    assert found == {"rank-0/sub/kept": "new", "rank-1/sub/kept": "new", "rank-1/own": "new"}

    lab.run("cp", "train:out", ".")
    lab.run("cp", "train:ledger", "out")
    assert {path.name for path in (lab.project / "out").iterdir()} == {"sub", "ledger"}


@pytest.mark.slow
def test_an_entry_outlives_a_restart_and_a_replacement(lab):
    config = lab.root / "ssh_config"
    config.write_text(lab.run("ssh-config", "train.yaml").out)
    colleague = {"HOME": str(lab.root / "tmp")}

    def as_an_editor(program, *words):
        """From another folder, and with neither the passphrase nor any other of muster's variables."""
        command = [program, "-F", config, *words]
        return subprocess.run(command, cwd="/", env={"PATH": "/usr/bin:/bin"}, capture_output=True, text=True)

    lab.run("stop", "train", "-y", env=colleague)
    stopped = as_an_editor("ssh", "train", "true")
    assert stopped.returncode == 255 and "muster start train" in stopped.stderr
    lab.write("code/model.py", "while it is stopped")
    assert "muster start train" in lab.run("sync", "train", code=1).err

    lab.apply("--detach", "--replace", "node[1]", "--allow-destroy", env=SECRETS | colleague)
    assert as_an_editor("ssh", "train-1", "hostname").stdout == "node-1-g2\n"
    assert as_an_editor("scp", "train:sky_workdir/model.py", lab.root / "copy").returncode == 0

    document = lab.project / ".muster/clusters/train/state.json"
    head, other = (machine["hosts"][0]["host_key"] for machine in json.loads(document.read_text())["machines"])
    document.write_text(document.read_text().replace(head, other))
    assert "Host key verification failed" in as_an_editor("ssh", "train", "true").stderr
