"""`status --watch`, and GPU drift, on one local cluster whose nodes have a stand-in for nvidia-smi."""

import json
import os
import pty
import signal

import pytest
from msgspec.structs import replace

from muster.engine.observe import watcher
from muster.engine.state.store import Store
from muster.schemas.diagnostics import MusterError, failure
from muster.stacks.local.provisioner import LocalProvisioner
from tests.observe.test_drift import count_logins
from tests.support.lab import read_until
from tests.support.model import state_after

BUSY = "0, 97, 40960, 81920, 0, 61, NVIDIA H100 80GB HBM3\n"
IDLE = "1, 0, 0, 81920, 0, 33, NVIDIA H100 80GB HBM3\n"


def answer(lab, rank, text):
    program = lab.node(rank).root / ".node/bin/nvidia-smi"
    program.write_text(f"#!/bin/sh\nprintf '{text}'\n")
    program.chmod(0o755)


def next_cluster(process):
    return json.loads(process.stdout.readline())["clusters"][0]


def interrupted(lab, process):
    process.send_signal(signal.SIGINT)
    return lab.finish(process)


def test_gpus_and_jobs_are_watched_over_one_login_until_a_node_goes(lab):
    resources = {"cloud": "local", "accelerators": "H100:2", "use_spot": True}
    lab.spec(num_nodes=2, resources=resources, run="sleep 999")
    lab.apply("--detach")
    answer(lab, 0, BUSY + IDLE.replace("0, 33", "3, 33"))
    answer(lab, 1, BUSY + "Unable to determine the device handle for GPU1: 0000:0A:00.0: Unknown Error\n")
    report = lab.json("drift", code=2)
    found = [(each["address"], each["kind"]) for each in report["findings"]]
    assert found == [("train.node[0]", "gpu_errors"), ("train.node[1]", "gpu_missing")]
    assert "--replace 'train.node[1]'" in report["findings"][1]["advice"]
    assert lab.planned("--refresh") == {}

    lab.run("submit", "train", "-d", "--", "sleep", "998")
    ours, theirs = pty.openpty()
    on_terminal = lab.start("status", "--watch", env={"TERM": "xterm", "COLUMNS": "120"}, stdout=theirs)
    os.close(theirs)
    screen = b""
    while b"device handle" not in screen:
        screen += os.read(ours, 4096)
    on_terminal.send_signal(signal.SIGINT)
    assert (on_terminal.communicate()[1], on_terminal.returncode) == (b"", 0)
    os.close(ours)
    assert b"H100:2  97% 0%   40.0 of 160 GiB" in screen and b"\x1b[?25l" in screen

    in_pipe = lab.start("status", "train.yaml", "--watch")
    table = read_until(in_pipe, "sleep 998")
    assert "job 1 running for" in table and "1 submitted job running" in table
    assert interrupted(lab, in_pipe).err == ""

    marks_of_work = [next(lab.home(rank).glob(".muster/*/*/active")) for rank in (0, 1)]
    logins, worked = count_logins(lab), [path.stat().st_mtime_ns for path in marks_of_work]
    watch = lab.start("status", "tr*", "--watch", "--format", "json")
    assert [len(node["gpus"]) for node in next_cluster(watch)["nodes"]] == [2, 1]
    answer(lab, 1, BUSY + IDLE)
    while len(next_cluster(watch)["nodes"][1]["gpus"]) == 1:
        pass
    assert count_logins(lab) == logins + 1
    assert [path.stat().st_mtime_ns for path in marks_of_work] == worked

    lab.sleepers(1, "998").pop().kill()
    lab.node(1).delete()
    while (cluster := next_cluster(watch))["nodes"][1]["power"] != "absent" or cluster["submitted"]:
        pass
    assert cluster["job"]["status"] == "lost" and len(cluster["nodes"][0]["gpus"]) == 2
    assert interrupted(lab, watch).err == ""


@pytest.mark.unit
def test_a_cloud_is_asked_again_only_after_a_while_or_a_change_even_if_it_fails(here, monkeypatch):
    asked = []

    def observe(self, cluster):
        asked.append(cluster.name)
        if len(asked) == 1:
            raise failure("Throttled")
        return []

    monkeypatch.setattr(LocalProvisioner, "observe", observe)
    monkeypatch.setattr(watcher, "CLOUD_INTERVAL", 1e9)
    state, watching = state_after({}, {}), watcher.Watcher(Store("store"))
    for _ in range(2):
        with pytest.raises(MusterError, match="Throttled"):
            watching.observe(state)
    for _ in range(2):
        watching.observe(replace(state, serial=2))
    assert len(asked) == 2
    monkeypatch.setattr(watcher, "CLOUD_INTERVAL", 0)
    watching.observe(replace(state, serial=2))
    assert len(asked) == 3
