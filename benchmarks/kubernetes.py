"""A job on two pods of a real one-node cluster, beside SkyPilot: from nothing, and after an edit."""

import os
import subprocess
import sys
import uuid

import yaml

from benchmarks import skypilot
from benchmarks.measuring import Side, compare, goal, new_lab
from benchmarks.peers import SKY
from tests.support.kubernetes import build
from tests.support.lab import MUSTER, eventually
from tests.support.mirror import CHECKOUT

NAME = "bench"
NODES = 2
TASK = {
    "name": NAME,
    "resources": {"infra": "k8s", "image_id": f"docker:{skypilot.IMAGE}", "cpus": 0.25, "memory": 0.5},
    "num_nodes": NODES,
    "workdir": "work",
    "run": "bash job.sh",
    "config": {"kubernetes": {"pod_config": {"spec": {"containers": [{"imagePullPolicy": "Never"}]}}}},
}
APPLY = [MUSTER, "apply", "task.yaml", "-y"]
LAUNCH = [SKY, "launch", "-y", "-c", NAME, "task.yaml"]
EXEC = [SKY, "exec", NAME, "task.yaml"]


class Job:
    """A task whose script, after each edit, says something that it never said before."""

    def __init__(self, lab):
        self._lab = lab
        lab.write("task.yaml", yaml.safe_dump(TASK))
        self.edit()

    def edit(self):
        self._word = uuid.uuid4().hex
        self._lab.write("work/job.sh", f'echo "{self._word} from rank $SKYPILOT_NODE_RANK"\n')

    def was_shown(self, output):
        return all(f"{self._word} from rank {rank}" in output for rank in range(NODES))

    def side(self, name, words, **options):
        return Side(name, words, self._lab, **{"before": self.edit, "check": self.was_shown} | options)


def await_no_pods(lab):
    kubectl = build.TOOLS / "conda/bin/kubectl"
    eventually(lambda: not build.run(kubectl, "get", "pods", "-o", "name", env=lab.env))


def beside_skypilot(lab, sky):
    """Times both tools. Only one has pods at a time, since SkyPilot's use a quarter of a core when idle."""
    job = Job(lab)

    def remove_ours():
        lab.run("destroy", "task.yaml", "-y")
        await_no_pods(lab)

    def remove_theirs():
        sky.run(SKY, "down", "-y", NAME)
        await_no_pods(lab)

    ours = job.side("muster apply", APPLY, before=remove_theirs)
    theirs = job.side("sky launch", LAUNCH, before=remove_ours, env=sky.env)
    compare(f"From nothing to the output of {NODES} pods", [ours, theirs], rounds=3, warm_up=False)
    goal("times faster than SkyPilot", theirs.median / ours.median, at_least=5)

    ours, theirs = job.side("muster apply", APPLY), job.side("sky exec", EXEC, env=sky.env)
    compare(f"Edit one file, and see the output of SkyPilot's {NODES} pods", [theirs], rounds=5)
    remove_theirs()
    lab.run(*APPLY[1:])
    submitted = job.side("muster submit", [MUSTER, "submit", NAME, "task.yaml"])
    compare("The same on muster's", [ours, submitted], rounds=5)
    for side in (ours, submitted):
        goal(f"{side.name}, times faster than SkyPilot", theirs.median / side.median, at_least=10)
    remove_ours()


def inside_the_cluster():
    with new_lab() as lab:
        lab.env["KUBECONFIG"] = os.environ["KUBECONFIG"]
        with skypilot.api_server(lab) as sky:
            beside_skypilot(lab, sky)


def main():
    if not (build.IMAGES / "pause.tar").exists():
        subprocess.run([sys.executable, "-m", build.__name__], cwd=CHECKOUT, check=True)
    skypilot.install()
    cluster = [CHECKOUT / "tests/support/kubernetes/cluster.sh", build.TOOLS]
    again = [sys.executable, "-c", f"import {__name__}; {__name__}.inside_the_cluster()"]
    subprocess.run([*cluster, *again], cwd=CHECKOUT, env=os.environ | {"IMAGES": str(skypilot.IMAGES)}, check=True)
