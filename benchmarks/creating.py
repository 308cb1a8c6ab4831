"""Making local nodes, and finding that nothing is to be done, beside Pulumi by itself."""

import json
import shutil
import subprocess
import sys

from benchmarks.measuring import Side, compare, goal, new_lab
from benchmarks.nodes import APPLY, nodes_of
from benchmarks.peers import PROGRAMS, PULUMI_SDK

PROGRAM = """
    import json, pulumi
    for kind, name, inputs in json.load(open("nodes.json")):
        pulumi.CustomResource(kind, name, inputs)
"""


class BarePulumi:
    """The resources in a cluster's checkpoint, as an ordinary project with the same provider and a folder backend."""

    def __init__(self, lab, model):
        self._lab = lab
        (checkpoint,) = model.project.glob(".muster/clusters/train/pulumi/.pulumi/stacks/*/cluster.json")
        resources = json.loads(checkpoint.read_text())["checkpoint"]["latest"]["resources"]
        declared = [
            (resource["type"], name, resource["inputs"] | {"folder": f"{lab.root}/state/muster/local/bare/{name}"})
            for resource in resources
            if resource["type"].endswith(":Node") and (name := resource["urn"].rpartition("::")[2])
        ]
        lab.write("nodes.json", json.dumps(declared))
        lab.write("__main__.py", PROGRAM)
        lab.write("Pulumi.yaml", f"name: bare\nruntime: {{name: python, options: {{virtualenv: {PULUMI_SDK.parent}}}}}")
        provider = f'#!/bin/sh\nexec {sys.executable} -P -m muster.stacks.local.provider "$@"\n'
        lab.env["PATH"] += f":{lab.write('bin/pulumi-resource-musterlocal', provider, 0o755).parent}"
        lab.env |= {
            "PULUMI_BACKEND_URL": (lab.root / "backend").as_uri(),
            "PULUMI_CONFIG_PASSPHRASE": "bare",
            "PULUMI_SKIP_UPDATE_CHECK": "true",
        }

    def start_afresh(self):
        """`stack init` is not timed, though muster's is."""
        lab = self._lab
        for node in nodes_of(lab):
            node.delete()
        shutil.rmtree(lab.root / "backend", ignore_errors=True)
        (lab.root / "backend").mkdir()
        words = [PROGRAMS / "pulumi", "stack", "init", "bare"]
        subprocess.run(words, cwd=lab.project, env=lab.env, check=True, capture_output=True)

    def up(self, **options):
        words = [PROGRAMS / "pulumi", "up", "--yes", "--skip-preview", "--parallel", "32"]
        return Side("pulumi up --skip-preview", words, self._lab, **options)


def has_running(lab, count):
    return lambda _: sum(bool(node.endpoint()) for node in nodes_of(lab)) == count


def create(count):
    with new_lab() as lab, new_lab() as other:
        lab.spec(num_nodes=count)
        lab.apply()
        bare = BarePulumi(other, lab)

        def start_afresh():
            for node in nodes_of(lab):
                node.delete()
            shutil.rmtree(lab.project / ".muster")

        ours = Side("muster", APPLY, lab, start_afresh, has_running(lab, count))
        theirs = bare.up(before=bare.start_afresh, check=has_running(other, count))
        compare(f"Create {count} local nodes", [ours, theirs], rounds=7)
    goal("times Pulumi", ours.median / theirs.median, at_most=1.3)


def change_nothing(count):
    with new_lab() as lab, new_lab() as other:
        lab.write("work/job.sh", "true\n")
        lab.spec(num_nodes=count, workdir="work", run="bash job.sh")
        lab.apply()
        bare = BarePulumi(other, lab)
        bare.up(before=bare.start_afresh, check=has_running(other, count)).run()
        ours = Side("muster", APPLY, lab, check=lambda output: "No changes" in output)
        theirs = bare.up(check=lambda output: f"{count + 1} unchanged" in output)
        compare(f"Apply with nothing to do, {count} nodes", [ours, theirs], rounds=7)
    goal("times faster than Pulumi", theirs.median / ours.median, at_least=5)


def main():
    create(8)
    change_nothing(16)
