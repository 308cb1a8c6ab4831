"""What scripts find on the nodes: each other, Slurm, modules and containers."""

import contextlib

import pytest

from tests.support.registry import Registry
from tests.support.slurm.build import APPTAINER
from tests.support.slurm_jobs import LOGIN_ADDRESS, await_file, home, on_login_network, spec

pytestmark = pytest.mark.rig

ALL_REDUCE = """
    import os
    import torch
    from torch import distributed

    distributed.init_process_group("gloo")
    total = torch.tensor([distributed.get_rank() + 1])
    distributed.all_reduce(total)
    print("sum", total.item(), os.environ["USER"], os.uname().nodename, os.environ["CUDA_VISIBLE_DEVICES"])
    distributed.destroy_process_group()
"""
RUN = """
module load torch
export MASTER_ADDR=$MUSTER_HEAD_IP MASTER_PORT=29500 RANK=$SLURM_NODEID WORLD_SIZE=$SLURM_JOB_NUM_NODES
GLOO_SOCKET_IFNAME=eth0 python train.py
"""


@pytest.mark.parametrize("sshd", ["usual", "no forwarding"])
def test_two_nodes_all_reduce_for_a_user_who_reaches_only_the_login_node(lab, rig, sshd):
    rig.admit(lab, sshd=sshd)
    rig.write("/etc/environment-modules/modules/torch", "#%Module\nprepend-path PATH /opt/torch/bin\n")
    rig.write("/home/alice/.bashrc", "echo Welcome\n")
    own_files = rig("ls -A; cat .bashrc .ssh/*")
    lab.write("work/train.py", ALL_REDUCE)
    spec(lab, gpus="H100:2", num_nodes=2, workdir="work", run=RUN)

    done = lab.apply()
    sums = {rank: [line for line in lines if line.startswith("sum")] for rank, lines in done.by_rank().items()}
    assert sums == {0: ["sum 3 alice n1 0,1"], 1: ["sum 3 alice n2 0,1"]}
    assert done.err.count("1 file sent") == 1
    assert rig.queue() == [] and lab.planned() == {} and lab.status()["complete"]
    assert rig("ps -u alice -o args= | grep -c '[m]uster'", "root", code=None) == "0"

    lab.run("destroy", "train", "-y")
    assert rig("ls -A; cat .bashrc .ssh/*") == own_files


def test_a_script_uses_srun_and_ssh_and_its_options_stay_text(lab, rig):
    comment = "a b'; touch pwned; $(touch pwned) `touch pwned` \"#"
    run = """
        [ $SKYPILOT_NODE_RANK = 0 ] || exit 0
        srun --ntasks-per-node 2 -c 1 bash -c 'echo task $SLURM_PROCID $HOSTNAME $CUDA_VISIBLE_DEVICES' | sort
        ssh $(tail -n 1 <<<"$SKYPILOT_NODE_IPS") 'echo $HOSTNAME $SLURM_NODEID' $(umask)
        squeue -h -j $SLURM_JOB_ID -o '%k|%f|%m|%b|%l'
        exit 3
    """
    spec(lab, num_nodes=2, run=run, options={"comment": comment, "constraint": "ib"}, resources={"memory": 1})
    failed = lab.apply(code=1)
    tasks = [f"task {task} n{task // 2 + 1} 0" for task in range(4)]
    assert failed.by_rank()[0] == [*tasks, "n2 1 0022", f"{comment}|ib|1G|gres:gpu:nvidia_h100_80gb_hbm3:1|30:00"]
    assert "Rank 0 of train exited 3" in failed.err and not [*rig.home().rglob("pwned")]
    assert rig("squeue -h --states=all -o %T") == "FAILED"
    assert lab.planned() == {}


def test_an_image_runs_under_apptainer_and_its_job_has_time_to_save(lab, rig):
    with on_login_network(rig):
        registry = Registry(LOGIN_ADDRESS)
    with contextlib.closing(registry):
        image, registry.login = registry.publish("one"), "team:sesame-7Hq"
        parts = {"USERNAME": "team", "PASSWORD": "sesame-7Hq", "SERVER": registry.address}
        lab.env |= (login := {f"SKYPILOT_DOCKER_{name}": value for name, value in parts.items()})
        run = """
            echo $(</version) $PATH $SLURM_NODEID $CUDA_VISIBLE_DEVICES $(<made)
            export R=$SLURM_NODEID
            bash -c 'trap "sleep 1; cat /version >saved-$R; exit" TERM; touch up-$R; sleep 999 & wait'
        """
        spec(
            lab,
            resources={"image_id": f"docker:{image}"},
            num_nodes=2,
            secrets=dict.fromkeys(login),
            envs={"APPTAINER_NO_HTTPS": "1"},
            setup="cat /version >made",
            run=run,
        )
        assert "needs Apptainer, Singularity or Pyxis" in lab.apply(code=1).err and rig.queue() == []

        rig.write("/etc/profile.d/apptainer.sh", f"PATH=$PATH:{APPTAINER}/bin\n")
        lab.apply("--detach")
        await_file(rig, "up-*", 2)
    lab.run("cancel", "train")
    for rank, (line, *_) in lab.run("logs", "train").by_rank().items():
        version, path, *rest = line.split()
        assert (version, rest) == ("one", [str(rank), "0", "one"]) and "/opt/image/bin" in path.split(":")
    assert [file.read_text() for file in home(rig).glob("sky_workdir/saved-*")] == ["one", "one"]
    assert len([*home(rig).rglob("*.sif")]) == 1
