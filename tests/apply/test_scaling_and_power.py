"""Machines: ranks, scaling, power and destruction."""

import pytest

from tests.support.lab import is_alive


def test_a_skypilot_file_runs_unchanged_and_destroy_leaves_nothing(lab):
    lab.write(
        "spec.yaml",
        """\
        resources: {accelerators: "T4:1", cloud: aws, disk_size: 1024}
        workdir: .
        num_nodes: 4
        run: echo $SKY_NODE_RANK
        """,
    )
    assert lab.run("apply", "spec.yaml", "--cloud", "local", "-y").by_rank() == {n: [str(n)] for n in range(4)}
    on_head = lab.run("ssh", "spec", "--", "echo $SKY_NODE_RANK $MUSTER_HEAD_IP ${SSH_CONNECTION#* * }").out.split()
    assert on_head[:3] == ["0", *[lab.status("spec")["nodes"][0]["address"]] * 2]
    assert lab.run("plan", "spec.yaml", "--cloud", "local", "--detailed-exitcode").out == "No changes.\n"

    lab.run("exec", "spec", "--", "bash", "-c", "mkdir -p ro/x; chmod 0 ro; env -i setsid sleep 999 &>/dev/null &")
    processes = lab.sleepers(4) | lab.node_processes()
    lab.run("destroy", "spec.yaml", "-y")
    assert not [process for process in processes if is_alive(process)]
    assert not lab.client_processes()
    assert [path.name for path in (lab.root / "state/muster").glob("*/*")] == []
    assert list((lab.root / "tmp").iterdir()) == []
    assert lab.json("status")["clusters"] == []
    assert "Already destroyed" in lab.run("destroy", "spec", "-y").err


@pytest.mark.slow
def test_each_machine_keeps_its_rank(lab):
    def born_as(*ranks):
        """Each disk remembers the rank that it was set up with, and which apply did it."""
        addresses = [node["address"] for node in lab.status()["nodes"]]
        seen = lab.shell('echo $SKYPILOT_NODE_RANK $(cat ~/born); echo "$SKYPILOT_NODE_IPS"').by_rank()
        assert seen == {rank: [f"{rank} {born}", *addresses] for rank, born in enumerate(ranks)}
        return addresses

    setup = "echo $SKYPILOT_SETUP_NODE_RANK/$SKYPILOT_NUM_NODES >> ~/born"
    lab.spec(num_nodes=4, setup=setup, run="echo $SKYPILOT_NODE_IPS")
    lab.apply()
    first = born_as("0/4", "1/4", "2/4", "3/4")

    lab.run("stop", "train", "-y")
    assert not lab.node_processes()
    assert set(lab.planned().values()) == {"start", "update"}
    lab.run("start", "train", "-y")
    assert not set(born_as("0/4", "1/4", "2/4", "3/4")) & set(first)
    assert lab.planned() == {}

    lab.edit(num_nodes=6)
    printed = lab.apply().by_rank()
    addresses = born_as("0/4", "1/4", "2/4", "3/4", "4/6", "5/6")
    assert printed == {rank: [" ".join(addresses)] for rank in range(6)}
    slow_first = "[[ $MUSTER_NODE_RANK == 1 ]] && sleep 1; cat ~/born"
    assert lab.shell(slow_first, "--ranks", "1,3").out == "[rank 1] 1/4\n[rank 3] 3/4\n"

    lab.edit(num_nodes=3)
    assert "--allow-destroy" in lab.apply(code=1).err
    assert len(lab.node_folders()) == 6
    lab.apply("--allow-destroy")
    born_as("0/4", "1/4", "2/4")

    lab.apply("--replace", "train.node[1]", "--allow-destroy")
    born_as("0/4", "1/3", "2/4")
    assert len(lab.node_folders()) == 3
    assert lab.planned() == {}


def test_growing_sets_up_the_new_nodes_and_leaves_the_old_disks_alone(lab):
    def snapshot():
        files = [path for rank in (0, 1) for path in (lab.home(rank) / "sky_workdir").iterdir()]
        return {path: (path.stat().st_ino, path.stat().st_ctime_ns) for path in files}

    lab.write("a.py", "1")
    lab.spec(num_nodes=2, workdir=".", setup="echo set up | tee -a marker")
    lab.apply()
    before, servers = snapshot(), [node["address"] for node in lab.status()["nodes"]]
    lab.edit(num_nodes=4)
    assert lab.apply().by_rank() == {2: ["set up"], 3: ["set up"]}
    assert snapshot() == before
    assert [node["address"] for node in lab.status()["nodes"]][:2] == servers
    assert lab.run("exec", "train", "--ranks", "0", "--", "ssh", "train-3", "cat sky_workdir/a.py").out == "1"


@pytest.mark.slow
def test_update_restart_and_power_keep_the_disk(lab):
    def address():
        return lab.status()["nodes"][0]["address"]

    lab.write("cfg/x", "kept")
    lab.spec(file_mounts={"/tmp/cfg": "./cfg"}, setup="echo once; touch /tmp/scratch", power="stopped")
    assert lab.apply().by_rank() == {}
    assert (lab.status()["nodes"][0]["power"], lab.planned()) == ("stopped", {})
    lab.edit(power="running")
    assert lab.apply().by_rank() == {0: ["once"]}
    first = address()

    lab.edit(resources={"cloud": "local", "disk_size": 512})
    lab.apply()
    assert address() == first

    # A boot empties /tmp. The mount is back before any script runs, though no fingerprint changed.
    lab.edit(
        resources={"cloud": "local", "disk_size": 512, "accelerators": "L4:2"},
        run="ls /tmp | grep -x -e cfg -e scratch; cat /tmp/cfg/x",
    )
    assert lab.planned() == {"train.node[0]": "restart", "train.run": "run"}
    assert lab.apply().by_rank() == {0: ["cfg", "kept"]}
    assert address() != first

    lab.run("stop", "train.yaml", "-y")
    assert "muster start train" in lab.shell("true", code=1).err
    assert lab.run("logs", "train").by_rank() == {0: ["cfg", "kept"]}
    lab.write("cfg/x", "edited, and not applied")
    lab.run("start", "train", "-y")
    assert lab.shell("cat /tmp/cfg/x; echo $SKYPILOT_NUM_GPUS_PER_NODE").out == "kept2\n"
