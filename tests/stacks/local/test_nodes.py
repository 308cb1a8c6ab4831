"""Local nodes as processes of this machine: reboots, limits, other states, and no bubblewrap."""

import json
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.lab import is_alive
from tests.support.mirror import CACHE

pytestmark = pytest.mark.slow


def test_after_a_reboot_a_node_reads_as_stopped_and_its_old_pid_is_left_alone(lab):
    lab.spec(setup="echo once")
    lab.apply()
    node = lab.node(0)
    record = node.folder / "boot.json"
    with subprocess.Popen(["sleep", "600"]) as bystander:
        ticks = Path(f"/proc/{bystander.pid}/stat").read_text().split()[21]

        def reboot():
            """Another process now has the node's pid, and even its start time, in another boot."""
            node.stop()
            process = {"pid": bystander.pid, "birth": f"an earlier boot/{ticks}"}
            record.write_text(json.dumps(json.loads(record.read_text()) | {"process": process}))

        try:
            reboot()
            assert lab.status()["nodes"][0]["power"] == "stopped"
            assert lab.planned("--refresh")["train.node[0]"] == "start"
            assert lab.apply().by_rank() == {}
            assert lab.shell("echo up").out == "up\n"
            reboot()
            lab.run("destroy", "train", "-y")
            assert bystander.poll() is None
        finally:
            bystander.kill()
    assert not lab.node_folders()


def test_two_states_with_one_name_never_touch_each_other(lab):
    lab.spec(run="echo mine")
    for state in ("one", "two"):
        lab.apply("--state", state)
    assert "another state" in lab.run("doctor", "--state", "one").out
    lab.run("destroy", "train", "-y", env={"MUSTER_STATE": "one"})
    assert lab.run("--state", "two", "logs", "train").by_rank() == {0: ["mine"]}


def test_75_nodes_under_a_low_limit_on_open_files(lab):
    lab.spec(num_nodes=75, run="ulimit -Sn")
    assert "Too few open files" in lab.apply(code=1, wrapper=["prlimit", "--nofile=256:256"]).err
    assert not lab.node_folders()
    assert lab.apply(wrapper=["prlimit", "--nofile=256:4096"]).by_rank() == {rank: ["4096"] for rank in range(75)}


def test_where_bubblewrap_does_not_work_nodes_run_unconfined_and_still_leave_nothing(lab):
    """The real bwrap stands outside, to make an ordinary account even for root. muster finds a broken one."""
    lab.write("broken/bwrap", "#!/bin/sh\nexit 1\n", mode=0o755)
    passwd = lab.write("passwd", f"someone:x:1000:1000::{lab.env['HOME']}:/bin/bash\n")
    account = [CACHE / "muster/tools/bin/bwrap", "--unshare-user", "--uid", "1000", "--gid", "1000"]
    account += ["--dev-bind", "/", "/", "--ro-bind", passwd, "/etc/passwd"]
    story = '"$0" apply train.yaml -y && "$0" cp passwd train:copy && "$0" exec train --ranks 0 -- ls ../copy'
    wrapper = [*account, "sh", "-c", story + ' && "$0" destroy train -y']
    daemon = f"setsid sleep 999 & echo $! > {lab.root}/pid$MUSTER_NODE_RANK"
    lab.spec(num_nodes=2, workdir="broken", run=f"{daemon}; ls; ssh train-1 'echo $HOME'")
    result = lab.run(wrapper=wrapper, env={"PATH": f"{lab.project}/broken:{lab.env['PATH']}"})
    assert "Scripts run unconfined" in result.err
    listing, peer_home = result.by_rank()[0]
    assert listing == "bwrap" and peer_home.endswith("node-1-g1/root/home/muster")
    daemons = {int(path.read_text()) for path in lab.root.glob("pid*")}
    assert len(daemons) == 2 and not [p for p in psutil.process_iter() if p.pid in daemons and is_alive(p)]
    assert not lab.node_folders() and not list((lab.root / "home").iterdir())
