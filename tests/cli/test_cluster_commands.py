"""exec, ssh, cp, and what apply shows on a terminal, in JSON and in Python. The tests share two nodes."""

import contextlib
import subprocess
import sys
import urllib.request

import pytest

from tests.support.lab import eventually
from tests.support.refused_logins import refusing
from tests.support.terminal import on_a_terminal
from tests.support.web_server import head_address, serve

pytestmark = pytest.mark.xdist_group("commands")


@pytest.fixture
def lab(shared_lab):
    shared_lab.spec(num_nodes=2, envs={"A": 1})
    shared_lab.apply("--allow-interrupt")
    return shared_lab


def test_exec_and_ssh_see_the_envs_and_the_rank(lab):
    assert lab.run("exec", "train", "--", "printenv", "A", "MUSTER_NODE_RANK").by_rank() == {
        0: ["1", "0"],
        1: ["1", "1"],
    }
    assert (
        lab.run("ssh", "train", "--rank", "1", "--", "echo $A $MUSTER_NODE_RANK $PWD").out
        == "1 1 /home/muster/sky_workdir\n"
    )
    code, screen = on_a_terminal(lab, "ssh", "train", "--rank", "1", typed="echo rank=$MUSTER_NODE_RANK; exit 0\n")
    assert code == 0 and "rank=1" in screen


def test_exec_passes_its_words_on_as_they_are(lab):
    words = ["a b", "$(id)", "*", "it's", "", "--help"]
    assert lab.run("exec", "train", "--ranks", "1", "--", "printf", "<%s>", *words).out == "".join(
        f"<{w}>" for w in words
    )
    assert "Rank 1 exited 5" in lab.shell("exit $((MUSTER_NODE_RANK * 5))", code=1).err
    assert "no rank 2" in lab.shell("true", "--ranks", "2", code=1).err


def test_exec_prints_the_other_ranks_when_one_cannot_be_reached(lab):
    done = lab.shell("echo up", code=1, wrapper=refusing("node-0-*"))
    assert done.by_rank() == {1: ["up"]} and "SSH connection refused" in done.err


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        pytest.param("echo up; sleep 999", id="quiet"),
        pytest.param("trap '' TERM; echo up; sleep 999", id="outlasts its parent"),
        pytest.param("sleep 999 & while echo up; do sleep 0.05; done", id="first to see the broken pipe"),
    ],
)
def test_an_exec_ends_with_its_client(lab, script):
    client = lab.start("exec", "train", "--live", "--", "bash", "-c", script)
    unheard = {b"[rank 0] up\n", b"[rank 1] up\n"}
    while unheard:
        line = client.stdout.readline()
        assert line
        unheard.discard(line)
    lab.sleepers(2)
    client.kill()
    lab.finish(client, code=None)
    eventually(lambda: not lab.node_processes("999"))
    homes = [lab.home(rank) for rank in range(2)]
    eventually(lambda: not any(list(home.glob(".muster/*/*/execute.*")) for home in homes))


def test_cp_goes_both_ways(lab):
    lab.write("up/a b", "text")
    lab.run("cp", "up", "train:~/copied", "--rank", "1")
    assert (lab.home(1) / "copied/a b").read_text() == "text"
    lab.run("cp", "--rank", "1", "train:copied/a b", "down")
    assert (lab.project / "down").read_text() == "text"
    lab.run("cp", "train:copied", "nothing", code=1)


def test_ssh_config_works_with_plain_ssh_and_peers_reach_each_other(lab):
    config = lab.write("ssh_config", lab.run("ssh-config").out)
    peer = lab.status()["nodes"][0]["address"]
    script = f"hostname; ssh {peer} hostname"
    assert subprocess.check_output(["ssh", "-F", config, "train-1", script], text=True) == "node-1-g1\nnode-0-g1\n"


@pytest.mark.slow
def test_ssh_keys_let_people_in_until_they_are_removed(lab):
    key = lab.root / "person"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    node = lab.status()["nodes"][1]
    options = [
        "-oBatchMode=yes",
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null",
        "-oIdentitiesOnly=yes",
    ]
    login = ["ssh", "-F", "none", *options, "-i", key, "-p", str(node["port"]), f"muster@{node['address']}", "true"]
    for keys, status in (([key.with_suffix(".pub").read_text()], 0), ([], 255)):
        lab.edit(ssh_keys=keys)
        assert lab.planned() == {"train.access": "update"}
        lab.apply()
        assert subprocess.run(login, capture_output=True, check=False).returncode == status


@pytest.mark.slow
def test_ssh_forwards_a_port(lab):
    head = head_address(lab)
    serving = f"{serve(head, 8202)} & read; kill $!"
    tunnel = lab.start("ssh", "train", "-L", f"{head}:8201:{head}:8202", "--", serving, stdin=subprocess.PIPE)

    def answer():
        with contextlib.suppress(OSError):
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{head}:8201").status

    assert eventually(answer) == 200
    lab.finish(tunnel, code=None)


def test_a_terminal_is_asked_and_gets_a_live_table_and_ci_gets_plain_lines(lab):
    lab.edit(setup="true", run="echo [bold]out")
    assert on_a_terminal(lab, "apply", "train.yaml", typed="n\n")[0] == 1
    assert "train.run" in lab.planned()
    code, screen = on_a_terminal(lab, "apply", "train.yaml", typed="y\n")
    assert code == 0 and "[rank 1] [bold]out" in screen and "✓" in screen and "setup: done" not in screen
    plain = lab.apply("--rerun", "setup")
    assert "[rank 1] setup: done\n" in plain.err and "\x1b" not in plain.all


def test_apply_reports_in_json_and_state_can_be_read(lab):
    lab.edit(run="echo noise")
    (cluster,) = lab.json("apply", "train.yaml", "-y")["clusters"]
    assert cluster["job"]["status"] == "succeeded"
    assert lab.json("state", "show", "train")["clusters"] == lab.json("state", "list")["clusters"] == [cluster]
    assert f'"lineage": "{cluster["lineage"]}"' in lab.run("state", "pull", "train").out
    assert lab.run("logs", "train", "--status", "--follow").out.endswith("succeeded\n")
    assert {found["severity"] for found in lab.json("doctor")["diagnostics"]} <= {"note", "warning"}


def test_the_python_api(lab):
    lab.edit(run="echo $A$MUSTER_NODE_RANK")
    program = """
import muster
plan = muster.plan(muster.load("train.yaml", envs={"A": "x"}))
print([change.address for change in plan.changes])
lines = []
(outcome,) = muster.apply(plan, on_event=lambda event: lines.append(getattr(event, "text", "")))
print(outcome.cluster, outcome.job, sorted(filter(None, lines)))
try:
    muster.apply(plan)
except muster.MusterError as problem:
    print(problem.diagnostics[0].summary)
"""
    out = subprocess.check_output([sys.executable, "-c", program], cwd=lab.project, env=lab.env, text=True)
    assert out == "['train.run']\ntrain succeeded ['x0', 'x1']\nThe plan is stale\n"
