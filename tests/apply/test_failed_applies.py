"""What a failed apply removes, what it keeps, and what it says still bills."""

import json
import os
import signal

import pytest

from tests.support.lab import read_until
from tests.support.refused_logins import refusing


def machines(lab):
    return [folder.name for folder in lab.node_folders()]


@pytest.mark.slow
def test_only_a_machine_that_never_accepted_a_login_is_removed(lab):
    lab.spec(num_nodes=3, setup="echo kept > ~/file; sleep 999")
    applying = lab.start("apply", "train.yaml", "-y", wrapper=refusing("node-[12]-*", wait=True))
    lab.sleepers(1)
    applying.kill()  # so that state never hears of the login on rank 0
    lab.finish(applying, code=None)
    assert len(list((lab.project / ".muster").rglob("unreached/*"))) == 2
    assert list((lab.root / "state").rglob("unreached/*")) == []  # no copy of the store may bring a mark back
    lab.shell("echo by hand > ~/file", "--ranks", "1")

    report = lab.json("apply", "train.yaml", "-y", wrapper=refusing("*"), code=1)
    removal, bill = report["diagnostics"][-2:]
    assert removal["detail"].startswith("train.node[2] never accepted a login")
    assert bill["detail"].startswith("It has 2 machines running") and "muster destroy train" in bill["fix"]
    assert machines(lab) == ["node-0-g1", "node-1-g1"]
    assert [(lab.home(rank) / "file").read_text() for rank in range(2)] == ["kept\n", "by hand\n"]

    lab.edit(setup="true")
    assert lab.planned()["train.node[2]"] == "create"
    lab.apply()
    assert machines(lab) == ["node-0-g1", "node-1-g1", "node-2-g2"]


@pytest.mark.slow
def test_a_machine_outlasts_an_interrupt_and_the_flag_but_not_a_start_that_gives_up(lab):
    lab.spec()
    applying = lab.start("apply", "train.yaml", "-y", wrapper=refusing("*", wait=True), bufsize=0)
    read_until(applying, "refused a login", stream="stderr")
    applying.send_signal(signal.SIGTERM)
    assert "train is still up" in lab.finish(applying, code=1).err
    err = lab.apply("--keep-unreachable", wrapper=refusing("*"), code=1).err
    assert "Unreachable machine kept" in err and "It has 1 machine running" in err and machines(lab) == ["node-0-g1"]
    err = lab.run("start", "train", "-y", wrapper=refusing("*"), code=1).err
    assert "Unreachable machine removed" in err and "Nothing bills" in err and machines(lab) == []


def test_a_failed_apply_ends_with_the_bill_wherever_its_output_goes(lab):
    lab.spec(setup="echo setting up; exit 3")
    last_line = "`muster stop train` powers it off, and keeps its disks. `muster destroy train` removes it all.\n"
    assert lab.apply(wrapper=("sh", "-c", 'exec "$@" >&-', "sh"), code=1).err.endswith(last_line)

    for words in ((), ("--format", "json")):
        reader, writer = os.pipe()
        os.close(reader)
        applying = lab.start("apply", "train.yaml", "-y", *words, stdout=writer)
        os.close(writer)
        err = applying.communicate()[1].decode()
        assert applying.returncode == 1 and err.endswith(last_line), err

    lab.edit(setup="true", run="exit 4")
    failure, bill = json.loads(lab.apply("--format", "json", code=1).out)["diagnostics"]
    assert (failure["summary"], bill["detail"]) == ("Job failed", "It has 1 machine running.")


@pytest.mark.slow
def test_survivors_are_stopped_once_a_job_is_out_of_retries_and_an_unreachable_replacement_goes(lab):
    lab.spec(resources={"cloud": "local", "use_spot": True}, num_nodes=2, detach=True, run="sleep 999")
    lab.apply()
    lab.node(1).delete()
    err = lab.run("recover", wrapper=refusing("*-g2"), code=1).err
    assert "train.node[1] never accepted a login" in err and "It has 1 machine running" in err
    err = lab.run("recover", "--budget", "1", code=1).err
    assert "Out of retries" in err and "It keeps the disks of 1 machine" in err
    assert (machines(lab), lab.node_processes()) == (["node-0-g1"], set())


@pytest.mark.slow
def test_workers_whose_turn_never_came_get_a_login_before_any_is_removed(lab):
    machine = {"node_config": {"InstanceType": "m6i.large"}, "resources": {}}
    keys = {
        "cluster_name": "train",
        "max_workers": 2,
        "provider": {"type": "aws", "region": "us-east-1"},
        "head_node_type": "head",
        "available_node_types": {"head": machine, "cpu": machine | {"min_workers": 2}},
        "setup_commands": ["false"],
    }
    lab.write("train.yaml", json.dumps(keys))
    err = lab.apply("--cloud", "local", wrapper=refusing("cpu-1-*"), code=1).err
    assert "train.cpu[1] never accepted a login" in err and machines(lab) == ["cpu-0-g1", "head-0-g1"]
