"""Clusters on machines that the user already has, through the real ssh, agent and sshd."""

import contextlib
import shutil
import signal

import pytest
import yaml

from tests.support.lab import eventually
from tests.support.mirror import CHECKOUT
from tests.support.registry import Registry

SSH = {"cloud": "ssh"}


def as_the_user(own, name, script):
    options = ["-F", own.folder / "config", "-i", own.key, "-o", f"UserKnownHostsFile={own.folder}/known_hosts"]
    return own.tool("ssh", *options, name, script)


@pytest.mark.slow
def test_the_example_through_an_agent_and_a_jump_host(lab, own):
    locked = own.new_key("work", passphrase="sesame")
    own.boot("gpu-1", locked), own.boot("gpu-2", locked), own.boot("gate")
    own.append("config", f"Include {own.folder}/fleet\nMatch originalhost gpu-*\n  IdentityFile ~/.ssh/work\n")
    own.alias("gate")
    own.alias("gpu-1", None, "HostKeyAlias first", "RemoteCommand exit 9", "RequestTTY force", file="fleet")
    own.alias("gpu-2", None, "ProxyJump gate", "StrictHostKeyChecking accept-new", file="fleet")
    own.trust("gpu-1", known_as="first"), own.trust("gate")
    shutil.copytree(CHECKOUT / "examples/own-hosts", lab.project, dirs_exist_ok=True)
    before = own.disk("gpu-2")

    assert "SSH key needs a passphrase" in lab.run("apply", "own-hosts.yaml", "-y", code=1).err
    own.start_agent(locked, "sesame")
    head = own.address("gpu-1").partition("@")[2].partition(":")[0]
    assert lab.run("apply", "own-hosts.yaml", "-y").by_rank() == {
        rank: [f"gpu-{rank + 1} is rank {rank} of 2, and the head is at {head}."] for rank in (0, 1)
    }
    assert "Accepted publickey" in (own.home("gate").parents[2] / "sshd.log").read_text()
    assert len((own.folder / "known_hosts").read_text().splitlines()) == 3
    lab.run("plan", "own-hosts.yaml", "--refresh", "--detailed-exitcode")

    assert "gpu-2 is rank 1" in lab.run("logs", "own-hosts").out
    assert lab.run("ssh", "own-hosts", "--rank", "1", "--", "printenv MUSTER_NODE_RANK").out == "1\n"
    assert "gpu-2" in lab.run("exec", "own-hosts", "--rank", "0", "--", "ssh", "own-hosts-1", "hostname").out
    assert "exited 255" in lab.run("exec", "own-hosts", "--", "sh", "-c", "sleep 999 & exit 255", code=1).err
    lab.run("cp", "own-hosts:sky_workdir/introduce.sh", lab.root / "copy", "--rank", "1")
    assert (lab.root / "copy").read_text() == (lab.project / "introduce.sh").read_text()
    (lab.root / "pasted").write_text(lab.run("ssh-config").out)
    assert own.tool("ssh", "-F", lab.root / "pasted", "own-hosts-1", "hostname") == "gpu-2\n"
    (own.home("gpu-2") / "sky_workdir/introduce.sh").unlink()
    assert [found["kind"] for found in lab.json("drift", code=2)["findings"]] == ["file_changed"]

    # A command and its connection end with a client that is killed.
    client = lab.start("exec", "own-hosts", "--rank", "1", "--", "sleep", "777")
    eventually(lambda: "sleep 777" in own.commands("gpu-2"))
    client.send_signal(signal.SIGKILL)
    client.communicate()
    eventually(lambda: "sleep 777" not in own.commands("gpu-2"))
    eventually(lambda: [process.name() for process in lab.client_processes()] == ["ssh-agent"])

    lab.run("destroy", "own-hosts", "-y")
    assert own.disk("gpu-2") == before
    eventually(lambda: own.commands("gpu-2") == [])


def test_leaving_removes_what_muster_put_there_and_nothing_else(lab, own):
    own.add("a"), own.add("b")
    for name in "ab":
        home = own.home(name)
        for folder in ("sky_workdir/empty", "dotfiles", ".ssh"):
            (home / folder).mkdir(parents=True)
        for file in ("train.py", "dropped.txt", "both.txt", "notes.txt"):
            (home / "sky_workdir" / file).write_text(f"the user's {file}")
        (home / "dotfiles/ssh").write_text("Host elsewhere\n  User me\n\n\n")
        (home / ".ssh/config").symlink_to("../dotfiles/ssh")
        (home / ".ssh/authorized_keys").write_text("# mine, with no end of line")
        as_the_user(own, name, "setsid sleep 111 </dev/null >/dev/null 2>&1 &")
    before = own.disk("a"), own.disk("b")
    for file in ("train.py", "dropped.txt", "both.txt", "log.txt", "empty/x", "deep/er/it's  a\n$(file) [@]"):
        lab.write(f"code/{file}", "muster's")
    (lab.project / "code/link").symlink_to("train.py")
    lab.git("init", cwd=lab.project / "code"), lab.git("add", ".", cwd=lab.project / "code")
    lab.write("settings.ini", "x")
    job = (
        "[ $(hostname) = b ] || { echo 42 > deep/result; echo more | tee -a log.txt >> both.txt; }; echo up; sleep 333"
    )
    keys = {"workdir": "code", "file_mounts": {"/data/cfg/settings.ini": "settings.ini"}, "detach": True}
    lab.spec(resources=SSH, hosts=["a", own.address("b")], setup="setsid sleep 222 &>/dev/null &", run=job, **keys)
    refused = lab.apply(code=1).err
    assert all(f"Rank {rank} has its own version of ~/sky_workdir/both.txt" in refused for rank in (0, 1))
    lab.apply("--allow-overwrite")
    eventually(lambda: all("sleep 333" in own.commands(name) for name in "ab"))
    assert (own.home("a") / "sky_workdir/train.py").read_text() == "muster's"
    assert "never powers them off" in lab.run("stop", "train", "-y", code=1).err

    # A mistyped host costs the job nothing, even beside the removal of another.
    own.append("config", "Host typo\n  HostName 127.0.0.1\n  Port 9\n")
    lab.edit(hosts=["a", "typo"])
    assert "SSH connection refused" in lab.apply("--allow-interrupt", code=1).err
    assert "sleep 333" in own.commands("b") and lab.status()["job"]["status"] == "running"

    lab.edit(hosts=["a"])
    (lab.project / "code/dropped.txt").unlink()
    lab.apply("--allow-interrupt")  # and no --allow-destroy
    assert own.disk("b") == before[1]
    eventually(lambda: own.commands("b") == ["sleep 111"])
    assert (own.home("a") / "sky_workdir/dropped.txt").read_text() == "the user's dropped.txt"

    eventually(lambda: {"sleep 222", "sleep 333"} <= {*own.commands("a")})
    said = lab.run("destroy", "train", "-y").all
    assert "Changed files kept" in said and "log.txt" in said and "loses" not in said
    eventually(lambda: own.commands("a") == ["sleep 111"])
    after = own.disk("a")
    differing = {path for path in {*after, *before[0]} if after.get(path) != before[0].get(path)}
    assert {path.removeprefix("home/muster/sky_workdir/"): after[path][0] for path in differing} == {
        "deep": False,
        "deep/result": b"42\n",
        "log.txt": b"muster'smore\nmore\n",
        "both.txt": b"muster'smore\nmore\n",
        "both.txt.before-muster": b"the user's both.txt",
    }


def test_the_owners_edits_repository_and_own_logins_are_left_alone(lab, own):
    own.add("a"), own.add("b")
    folder = own.home("a") / "sky_workdir"
    (folder / "private").mkdir(mode=0o700, parents=True)
    lab.write("code/private/dropped.txt", "sent")
    lab.spec(resources=SSH, hosts=["a", "b"], workdir="code", run="ssh $(tail -n 1 <<<$MUSTER_NODE_IPS) hostname")
    assert lab.apply().by_rank() == {0: ["b"], 1: ["b"]}
    peer = lab.shell("tail -n 1 <<<$MUSTER_NODE_IPS", "--ranks", "0").out.strip()
    as_the_user(own, "a", f"/.node/bin/ssh -G {peer} > resolved")
    resolved = (own.home("a") / "resolved").read_text()
    assert "identityfile" in resolved and "peer_key" not in resolved

    (folder / "private/dropped.txt").write_text("edited there")
    (lab.project / "code/private/dropped.txt").rename(lab.project / "code/private/other.txt")
    lab.apply()
    assert (folder / "private/dropped.txt").read_text() == "edited there"
    assert not (own.home("b") / "sky_workdir/private/dropped.txt").exists()
    assert (folder / "private").stat().st_mode & 0o777 == 0o700

    lab.git("init", cwd=folder)
    lab.edit(hosts=["a"], workdir={"url": "http://127.0.0.1:9/never-asked.git"})
    assert "a repository that muster did not make" in lab.apply(code=1).err


@pytest.mark.slow
def test_hosts_and_clusters_that_share_a_home_keep_apart(lab, own):
    own.add("a")
    own.alias("twin", "a")
    (own.home("a") / "sky_workdir").mkdir()
    (own.home("a") / "sky_workdir/shared.txt").write_text("the user's")
    before = own.disk("a")
    lab.write("code/shared.txt", "first")
    dropped, _ = (lab.write(f"{folder}/common.txt", "the same") for folder in ("code", "other"))
    lab.spec(resources=SSH, hosts=["a", "twin"], workdir="code", run="echo I am $MUSTER_NODE_RANK")
    assert lab.apply("--allow-overwrite", wrapper=own.as_account_home()).by_rank() == {0: ["I am 0"], 1: ["I am 1"]}
    assert (own.home("a") / ".ssh/authorized_keys").read_text().count("# begin") == 2

    lab.write("other/shared.txt", "second")
    other = {"hosts": ["a"], "workdir": "other", "run": "sleep 444", "detach": True}
    lab.write("other.yaml", yaml.safe_dump(other))
    assert "Files of another cluster overwritten" in lab.run("apply", "other.yaml", "-y").err
    eventually(lambda: "sleep 444" in own.commands("a"))

    lab.edit(hosts=["twin", "a"])
    dropped.unlink()
    assert "rank: 1 -> 0" in lab.run("plan", "train.yaml").out
    assert lab.apply().by_rank() == {0: ["I am 0"], 1: ["I am 1"]}
    assert (own.home("a") / "sky_workdir/common.txt").exists()  # which the other cluster still syncs
    assert [node["resource"] for node in lab.status()["nodes"]] == ["train.twin[0]", "train.a[0]"]
    lab.edit(run="exit $((MUSTER_NODE_RANK * 7))")
    assert "Rank 1 of train exited 7" in lab.apply(code=1).err

    lab.run("destroy", "train", "-y")
    assert "sleep 444" in own.commands("a")
    lab.run("drift", "other")
    lab.run("destroy", "other", "-y")
    assert own.disk("a") == before


@pytest.mark.slow
def test_leaving_removes_the_container(lab, own, monkeypatch):
    with contextlib.closing(Registry()) as registry:
        registry.publish("one")
        resources = {**SSH, "image_id": f"docker:{registry.address}/tiny:one"}
        lab.spec(resources=resources, hosts=["a"], file_mounts=registry.serve(lab), run="sleep 555", detach=True)
        monkeypatch.setenv("PATH", lab.env["PATH"])  # so that the host boots with podman
        own.add("a")
        lab.apply()
    eventually(lambda: "sleep 555" in own.commands("a"))
    assert as_the_user(own, "a", "podman ps -aq")
    lab.run("destroy", "train", "-y")
    assert "sleep 555" not in own.commands("a") and not as_the_user(own, "a", "podman ps -aq")
    assert not (own.home("a") / ".muster").exists()


@pytest.mark.slow
def test_a_host_that_cannot_be_trusted_or_reached(lab, own):
    _, second = own.boot("a"), own.boot("b")
    own.alias("a"), own.alias("b", None, "StrictHostKeyChecking no")
    before = own.disk("b")
    lab.spec(resources=SSH, hosts=["a", "b"], setup="true")
    own.trust("b", key_of="a")
    refused = lab.apply(code=1).err
    assert "SSH host key unknown" in refused and "SSH host key changed" in refused
    assert own.disk("b") == before
    assert "Already destroyed" in lab.run("destroy", "train", "-y").all

    (own.folder / "known_hosts").unlink()
    own.trust("a")
    lab.apply()
    own.key.rename(own.folder / "away")
    assert "SSH key denied" in lab.run("drift", code=1).all
    assert "No host of train answers" in lab.run("destroy", "train", "-y", code=1).err
    (own.folder / "away").rename(own.key)
    assert lab.planned("--refresh") == {}

    # One that is out of reach is not gone, and can still be dropped.
    second.stop()
    assert lab.planned() == {}
    lab.edit(hosts=["a"])
    said = lab.apply().err
    assert "Host not cleaned" in said
    own.boot("b"), own.alias("back", "b", "StrictHostKeyChecking no")
    as_the_user(own, "back", next(line for line in said.splitlines() if "on b: " in line).partition("on b: ")[2])
    assert own.disk("b") == before

    own.key.unlink()
    assert "on a: bash -c" in lab.run("destroy", "train", "-y", "--purge").err
    assert lab.json("status")["clusters"] == []
