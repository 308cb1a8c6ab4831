"""A job on two nodes of a real Slurm cluster, from nothing, beside a bare sbatch and SkyPilot."""

import contextlib
import os
import re
import shlex
import statistics
import subprocess
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from benchmarks import skypilot
from benchmarks.measuring import goal, new_lab
from benchmarks.peers import FOR_SLURM, ON_SLURM, SKY
from tests.support.lab import MUSTER, eventually
from tests.support.slurm.rig import rig_for

NAME = "bench"
NODES = 2
TASK = {
    "name": NAME,
    "resources": {"infra": "slurm/hpc", "accelerators": "H100:2", "cpus": 2, "memory": 2},
    "num_nodes": NODES,
    "workdir": "work",
    "run": "bash job.sh",
}
SBATCH = f"sbatch --wait --nodes={NODES} --gres=gpu:2 --cpus-per-task=2 --mem=2G --output=out --wrap='srun bash job.sh'"
GPU_NAMES = ".sky/catalogs/v8/common/accelerators.csv"  # which SkyPilot would otherwise download, once


@dataclass
class Tool:
    """How one tool runs the job and clears up after it, and the seconds that each run took."""

    name: str
    launch: list
    remove: list
    env: dict = field(default_factory=dict)
    until_output: list = field(default_factory=list)
    until_exit: list = field(default_factory=list)

    def run(self, lab, rig):
        word = uuid.uuid4().hex
        script = lab.write("work/job.sh", f'echo "{word} from $(hostname)"\n')
        options = {"cwd": lab.project, "env": lab.env | self.env, "text": True}
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        said, first_seen = "", {}
        began = time.perf_counter()
        with script.open() as stdin, subprocess.Popen([*rig.outside, *self.launch], stdin=stdin, **options) as process:
            for line in process.stdout:
                said += line
                if found := re.search(rf"{word} from (n\d)", line):
                    first_seen.setdefault(found[1], time.perf_counter() - began)
        self.until_exit.append(time.perf_counter() - began)
        if process.returncode or len(first_seen) != NODES:
            raise RuntimeError(f"{self.name} did not do its work:\n{said[-3000:]}")
        self.until_output.append(max(first_seen.values()))

        removal = subprocess.run([*rig.outside, *self.remove], stdin=subprocess.DEVNULL, **options)
        if removal.returncode:
            raise RuntimeError(f"{self.name} did not clear up:\n{removal.stdout[-3000:]}")
        eventually(lambda: not rig.queue())
        rig("rm -rf ~/.muster")


@contextlib.contextmanager
def skypilot_server(lab, rig):
    """Has the hosts install from a folder and report nothing, and yields a server that is ready to launch."""
    rig.write("/etc/uv/uv.toml", f'offline = true\nno-index = true\nfind-links = ["{ON_SLURM}/wheels"]\n')
    variables = [f"{name}={shlex.quote(value)}" for name, value in skypilot.OFFLINE.items()]
    for file in ("/etc/bash.bashrc", "/etc/profile.d/peers.sh"):
        rig.write(file, f"export PATH={ON_SLURM}/bin:$PATH {' '.join(variables)}\n")
    tools = {"programs": [FOR_SLURM / "bin"], "wheels": FOR_SLURM / "wheels"}
    env = {"PYTHONUNBUFFERED": "1"}  # or a pipe might hold back what a terminal would show
    with contextlib.closing(skypilot.Server(lab, "slurm", **tools, env=env, wrapper=rig.outside)) as server:
        for name, text in {".slurm/config": rig.ssh_config(), GPU_NAMES: "AcceleratorName,Clouds\nH100,[]\n"}.items():
            (server.home / name).parent.mkdir(parents=True, exist_ok=True)
            (server.home / name).write_text(text)
        server.warm_up()
        yield server


def report(title, seconds_by_name):
    """Prints the figures, and returns their medians."""
    print(f"\n{title}")
    for name, seconds in seconds_by_name.items():
        spread = f"{min(seconds):.3f} to {max(seconds):.3f}, {len(seconds)} runs"
        print(f"  {name:44}{statistics.median(seconds):8.3f} s  ({spread})", flush=True)
    return [statistics.median(seconds) for seconds in seconds_by_name.values()]


def main():
    rounds = int(os.environ.get("BENCH_ROUNDS", 3))
    with new_lab() as lab, rig_for(lab, {Path(ON_SLURM).name: FOR_SLURM}) as rig, skypilot_server(lab, rig) as sky:
        lab.write("task.yaml", yaml.safe_dump(TASK))
        ssh = ["ssh", "-F", Path(lab.env["HOME"], ".slurm/config"), "hpc"]
        tools = [
            Tool("muster apply", [MUSTER, "apply", "task.yaml", "-y"], [MUSTER, "destroy", "task.yaml", "-y"]),
            Tool("sbatch --wait", [*ssh, f"cat >job.sh && {SBATCH} && cat out"], [*ssh, "rm job.sh out"]),
            Tool("sky launch", [SKY, "launch", "-y", "-c", NAME, "task.yaml"], [SKY, "down", "-y", NAME], sky.env),
        ]
        for _ in range(1 + rounds):  # the first only fills caches, such as uv's on SkyPilot's nodes
            for tool in tools:
                tool.run(lab, rig)
    title = f"From nothing to the output of {NODES} Slurm nodes"
    ours, bare, theirs = report(title, {tool.name: tool.until_output[1:] for tool in tools})
    goal("seconds more than sbatch", ours - bare, at_most=5)
    goal("times faster than SkyPilot", theirs / ours, at_least=5)
    report("The same until the command exits", {tool.name: tool.until_exit[1:] for tool in tools})
