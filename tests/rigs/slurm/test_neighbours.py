"""Other users on the same node, and other clusters in the same home."""

import functools
import re
import subprocess

import pytest

from tests.support.lab import Lab
from tests.support.slurm_jobs import UNTIL_GO, await_file, home, spec

pytestmark = pytest.mark.rig

# A device that the job holds has no driver, and any other is forbidden.
OWN_GPUS = "for gpu in 0 1; do head -c 0 /run/gpus/nvidia$gpu 2>&1 | grep -q permitted || echo $gpu; done"


def test_two_users_share_a_node_and_reach_neither_the_others_job_nor_its_gpus(lab, rig):
    (lab.root / "bob").mkdir()
    labs = {"alice": lab, "bob": Lab(lab.root / "bob")}
    rig.admit(labs["bob"], "bob")
    for user, each in labs.items():
        each.env["TOKEN"] = f"token-of-{user}"
        run = f"({OWN_GPUS}) >draft; mv draft gpus; {UNTIL_GO}"
        spec(each, run=run, options={"nodelist": "n1"}, secrets={"TOKEN": None})
        each.apply("--detach")
    assert [await_file(rig, "gpus", user=user)[0].read_text() for user in labs] == ["0\n", "1\n"]
    assert "token-of" not in rig("ps -e -ww -o args; scontrol show job", "root")

    for user, other in (("alice", "bob"), ("bob", "alice")):
        node, folder = labs[other].status()["nodes"][0], f"/home/{other}/.muster/slurm/{home(rig, other).name}"
        ssh = f"/usr/bin/ssh -F none -oBatchMode=yes -oStrictHostKeyChecking=no -p {node['port']} {node['address']}"
        tries = [f"{ssh} -i ~/.muster/*/shared/../node-*/peer_key -l {name} true" for name in labs]
        tries += [f"ls {folder}", f"cat /proc/$(pgrep -n -u {other})/environ"]
        said = labs[user].shell(f"({OWN_GPUS}) | wc -l\n" + "\n".join(tries), code=1).all
        assert said.count("Permission denied") == len(tries) and "1\n" in said and f"token-of-{other}" not in said

    # Not even the account's own key, which opens the login node.
    node = lab.status()["nodes"][0]
    words = ["ssh", "-F", "none", "-oBatchMode=yes", "-oStrictHostKeyChecking=no", "-i", "/run/rig/id", "-l", "alice"]
    words += ["-oUserKnownHostsFile=/dev/null", "-p", str(node["port"]), node["address"], "true"]
    assert b"Permission denied" in subprocess.run([*rig.on_login_node(), *words], capture_output=True).stderr


def test_two_clusters_have_their_own_workdirs_when_muster_runs_on_the_login_node(lab, rig):
    (lab.root / "home/.slurm/config").unlink()
    # As root, since no other user may be able to read this checkout.
    there = ["nsenter", "--all", f"--target={rig.pid}", "nsenter", "--net=/run/netns/login"]
    lab.start = functools.partial(lab.start, wrapper=[*there, "env", f"--chdir={lab.project}"])
    lab.env["NOT_FOR_THE_JOB"] = "private"
    lab.write("muster.toml", '[slurm]\nworkdir = "/home/scratch/$USER"\n')
    for name in ("one", "two"):
        lab.write(f"{name}/name", name)
        run = "echo $(<name) $PWD ${NOT_FOR_THE_JOB-unset}"
        lab.write(f"{name}.yaml", f"name: {name}\nresources: {{infra: slurm}}\nworkdir: {name}\nrun: {run}\n")
    printed = lab.run("apply", "one.yaml", "two.yaml", "-y").out
    for name in ("one", "two"):
        assert re.search(rf"\] {name} /home/scratch/root/{name}-\w+/sky_workdir unset\n", printed)
