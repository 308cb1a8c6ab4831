"""The records and the logs of past jobs, which outlive their cluster."""

import re

import pytest

from tests.support.lab import eventually

CRASH = """
    [ $MUSTER_NODE_RANK = 2 ] || { seq 100; exec sleep 999; }
    until [ -e ~/go ]; do sleep 0.05; done
    seq 300000
    printf '%s\\n' 'Traceback (most recent call last):' '  File "train.py", line 3' "KeyError: 'lr'"
    seq -f 'boilerplate %g' 120
    echo 'torch.distributed.elastic.multiprocessing.errors.ChildFailedError:'
    exit 1
"""


@pytest.mark.slow
def test_records_and_logs_outlive_the_cluster_and_its_name_goes_on_counting(lab):
    def logs(*words):
        return lab.run("logs", "train", *words).by_rank()

    lab.write("README", "for the commit")
    lab.git("init")
    lab.git("add", "README")
    lab.git("commit", "-m", "first")
    lab.spec(num_nodes=3, envs={"LR": "0.1"}, run="echo early; sleep 2.2; seq 3; exec sleep 999")
    lab.apply("--detach")
    lab.sleepers(3)
    early, *later = (line.split() for line in logs("--timestamps", "--rank", "1")[1])
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", early[0]) and early[0] < later[0][0]
    assert (logs("--tail", "2", "--rank", "0"), logs("--tail", "0")) == ({0: ["2", "3"]}, {})

    lab.edit(run=CRASH)
    applying = lab.start("apply", "train.yaml", "-y", "--allow-interrupt", stdout=(lab.root / "out").open("w"))
    eventually(lambda: (lab.root / "out").read_text().count("] 100\n") == 2)
    (lab.home(2) / "go").touch()
    summary = applying.communicate()[1].decode().partition("Job failed")[2]
    assert "Rank 2 of train exited 1" in summary and "| KeyError: 'lr'" in summary
    assert "boilerplate 100" not in summary and applying.returncode == 1

    lab.run("submit", "train.yaml", "--", "echo", "submitted")
    lab.run("logs", "tr*", "--job", "2", "--download", "../whole")
    assert len((lab.root / "whole/job-2-rank-2.log").read_text().splitlines()) == 300_124
    before = lab.json("jobs", "train")["jobs"]
    lab.run("destroy", "train", "-y")

    assert lab.json("jobs", "train.yaml")["jobs"] == before
    assert [(job["number"], job["status"], job["envs"]) for job in before] == [
        (1, "cancelled", {"LR": "0.1"}),
        (2, "failed", {"LR": "0.1"}),
        (3, "succeeded", {}),
    ]
    assert all(len(job["commit"]) == 40 and "@" in job["started_by"] and job["cost"] == 0 for job in before)
    assert before[0]["duration"] >= 2
    assert (logs(), logs("--job", "1")[0][:4]) == ({0: ["submitted"]}, ["early", "1", "2", "3"])
    assert logs("--job", "1", "--rank", "1", "--timestamps")[1][0].split() == early
    kept = logs("--job", "2")
    assert (kept[0][0], len(kept[1])) == ("1", 20) and 1_000_000 < len("\n".join(kept[2])) <= 1 << 20
    assert lab.run("logs", "train", "--job", "2", "--status", code=1).out == "job 2 failed (rank 2 exited 1)\n"
    assert "no job 9" in lab.run("logs", "train", "--job", "9", code=1).err

    lab.spec(run="echo again")
    lab.apply()
    assert [job["number"] for job in lab.json("jobs")["jobs"]] == [1, 2, 3, 4]
    lab.run("state", "push", "train", "--to", "../moved")
    assert logs("--job", "3", "--state", "../moved") == {0: ["submitted"]}
