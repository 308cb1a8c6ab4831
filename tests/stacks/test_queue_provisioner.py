"""A whole cloud in one file, whose machines queue, cannot stop and have no disk. The engine knows nothing of it.

`python test_queue_provisioner.py MUSTER ARGUMENT...` runs muster with that cloud added.
"""

import functools
import signal
import sys
from pathlib import Path

import platformdirs
import pytest

from muster.engine.cli.main import main
from muster.stacks import registry
from muster.stacks.local.node import LocalNode
from muster.stacks.machines import LiveMachine, Shape, Site, differences
from muster.stacks.provider import Candidate, Capabilities, Catalog, Proposal, Provisioner
from tests.support.lab import read_until
from tests.support.mirror import CHECKOUT

CLOUD = "slurm"
REASON = "Waiting for 3 jobs ahead"


class QueueCatalog(Catalog):
    name, title, store, is_billed = CLOUD, "Queue", "s3", False

    def propose(self, spec, current, applied):
        shapes = {group.name: Shape("allocation", hourly_cost=0, stopped_hourly_cost=0) for group in spec.groups}
        return Proposal((Candidate(Site("partition"), shapes),))

    def effects(self, before, after):
        return dict.fromkeys(differences(before, after), "replace")

    def capabilities(self, shape):
        return Capabilities(why_no_stop="An allocation can only be given back.", has_disk=False)


class QueueProvisioner(Provisioner):
    """A request is a folder. It is pending until `admit` boots a node there."""

    def observe(self, cluster):
        machines = []
        for folder in sorted(requests_of(cluster).glob("*/")):
            endpoints = (endpoint,) if (endpoint := LocalNode(folder).endpoint()) else ()
            pending = None if endpoints else REASON
            machines.append(LiveMachine(folder.name, str(folder), "running", endpoints, pending=pending))
        return machines

    def converge(self, blueprint, operation):
        wanted = {machine.key for machine in blueprint.machines}
        self.remove(blueprint.cluster, [m for m in self.observe(blueprint.cluster) if m.key not in wanted])
        for key in wanted:
            folder = requests_of(blueprint.cluster) / key
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "key.pub").write_text(blueprint.public_key)

    def remove(self, cluster, machines):
        for machine in machines:
            LocalNode(Path(machine.id)).delete()


def requests_of(cluster):
    return platformdirs.user_state_path("muster") / "local" / cluster.lineage  # where the lab cleans up


def admit(*folders):
    for folder in folders:
        LocalNode(folder).start((folder / "key.pub").read_text(), confined=True)


@pytest.fixture
def lab(lab, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    lab.env["PYTHONPATH"] = str(CHECKOUT)
    lab.start = functools.partial(lab.start, wrapper=[sys.executable, "-P", __file__])
    lab.spec(resources={"cloud": CLOUD}, num_nodes=2, run="echo rank $MUSTER_NODE_RANK ran")
    return lab


def waiting_apply(lab, text=REASON):
    apply = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(apply, text, stream="stderr")
    return apply


def risks(lab, *words):
    changes = lab.json("plan", "train.yaml", *words)["resource_changes"]
    return {change["address"]: change["risks"] for change in changes if change["action"] == "delete"}


def test_a_job_runs_once_its_machines_leave_the_queue(lab):
    assert REASON in lab.apply("--detach").err
    requests = lab.node_folders()
    assert [(node["power"], node["pending"]) for node in lab.status()["nodes"]] == [("pending", REASON)] * 2

    apply = waiting_apply(lab)
    status = lab.run("status", "train").out
    assert REASON in status and "locked" not in status.lower()
    assert "An allocation can only be given back" in lab.run("stop", "train", "-y", code=1).err
    admit(*requests)
    assert lab.finish(apply).by_rank() == {0: ["rank 0 ran"], 1: ["rank 1 ran"]}
    assert lab.node_folders() == requests and lab.planned() == {}

    assert risks(lab, "--destroy") == {"train.node[0]": [], "train.node[1]": []}
    lab.edit(num_nodes=1)
    assert risks(lab) == {"train.node[1]": []}
    assert lab.apply().by_rank() == {0: ["rank 0 ran"]}  # with no --allow-destroy
    assert lab.node_folders() == requests[:1]


def test_an_interrupt_keeps_the_place_in_the_queue_and_a_destroy_gives_it_up(lab):
    apply = waiting_apply(lab)
    requests = lab.node_folders()
    apply.send_signal(signal.SIGINT)
    assert "Interrupted" in lab.finish(apply, code=1).err
    assert len(requests) == 2 and lab.node_folders() == requests

    apply = waiting_apply(lab)
    lab.run("destroy", "train", "-y")  # which needs the lock
    assert "Another command changed train" in lab.finish(apply, code=1).err
    assert lab.node_folders() == [] and lab.json("status")["clusters"] == []


def test_a_request_that_is_dropped_fails_the_apply_and_costs_the_others_nothing(lab):
    apply = waiting_apply(lab)
    kept, dropped = lab.node_folders()
    LocalNode(dropped).delete()
    said = lab.finish(apply, code=1).err
    assert "train.node[1] ended while train waited" in said and "never accepted a login" not in said
    assert lab.node_folders() == [kept] and lab.planned()["train.node[1]"] == "create"


def test_clusters_that_wait_do_not_keep_a_ninth_out_of_the_queue(lab):
    names = {f"c{number}" for number in range(9)}
    for name in names:
        lab.write(f"clusters/{name}.yaml", f"resources: {{cloud: {CLOUD}}}\nrun: echo")
    apply = lab.start("apply", "clusters", "-y", bufsize=0)
    read_until(apply, REASON, times=len(names), stream="stderr")
    assert len(lab.node_folders()) == len(names)
    apply.send_signal(signal.SIGINT)
    assert "Interrupted" in lab.finish(apply, code=1).err


if __name__ == "__main__":
    registry.register(CLOUD, QueueCatalog, QueueProvisioner)
    del sys.argv[0]
    main()
