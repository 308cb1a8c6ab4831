"""Drift on the nodes, and its repair. The clouds' own kinds are in their folders, and in the CI story."""

import re

import pytest

from tests.support.lab import eventually

SERVICE = "echo $$ >> ~/starts; echo result > output.txt; exec sleep 999"


def count_logins(lab):
    """Counts muster's logins on all nodes. Its key is the first that each has accepted; the peers use another."""
    logs = ((folder / "sshd.log").read_text() for folder in lab.node_folders())
    accepted = (re.findall(r"(?m)^Accepted publickey .* (\S+)\s*$", log) for log in logs)
    return sum(keys.count(keys[0]) for keys in accepted)


def test_edits_are_found_and_repaired_with_the_files_that_the_job_started_with(lab):
    for name in ("a b.py", "gone.py", "patched.py", "untouched.py"):
        lab.write(name, "as applied")
    lab.write("tool.sh", "", mode=0o755)
    (lab.project / "link").symlink_to("gone.py")
    lab.spec(
        num_nodes=2, workdir=".", detach=True, setup="echo by setup > patched.py; chmod +x untouched.py", run=SERVICE
    )
    lab.apply()
    logins = count_logins(lab)
    assert "No drift in 1 cluster." in lab.run("drift").out
    assert count_logins(lab) == logins + 1  # the head relays to the other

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
    assert lab.findings(code=0) == set()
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
    assert lab.findings() == {("train.node[1]", "not_ready"), ("train.run", "job_died")}
    assert {k: v for k, v in lab.planned("--refresh").items() if "node" in k} == {"train.node[1]": "restart"}
    lab.apply("--refresh")
    assert lab.findings(code=0) == set() and (lab.home(1) / "kept").exists()

    lab.edit(run="echo never applied")
    assert "Spec not applied" in lab.run("drift").err
    for keys in (lab.node(1).root / ".node/authorized_keys", lab.home(1) / ".ssh/authorized_keys"):
        keys.write_text("")
    for link_from_the_head in lab.node_processes("BatchMode=yes"):
        link_from_the_head.kill()
    blind = lab.run("drift", code=1)
    assert "Rank 1" in blind.err and "No drift" not in blind.out


@pytest.mark.slow
def test_a_failed_setup_is_drift_a_stray_outlives_other_changes_and_a_cancelled_job_is_not_recovered(lab):
    lab.spec(resources={"cloud": "local", "use_spot": True}, num_nodes=2, setup="exit 1", run="sleep 999")
    lab.apply(code=1)
    assert lab.run("status").out.startswith("train on local: setup failed on rank")
    (stray := lab.node_folders()[0].with_name("someones-copy")).mkdir()
    assert lab.findings() == {("train", "unfinished"), ("train.stray[someones-copy]", "stray")}
    lab.edit(setup="true", num_nodes=3)
    lab.apply("--detach")
    assert stray.exists()

    lab.node(1).delete()
    assert "is cancelled" in lab.run("cancel", "train").out
    recovered = lab.run("recover")
    assert "was cancelled" in recovered.err and "2 of 3 nodes running" in recovered.out
    lab.run("destroy", "train", "-y")
    assert lab.node_folders() == []
