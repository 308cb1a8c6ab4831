"""PyTorch, Open MPI and Ray, between pods of an image with no sshd, under the `restricted` level."""

import pytest
import yaml

from tests.support.kubernetes.build import ML
from tests.support.kubernetes.namespace import resources
from tests.support.mirror import CHECKOUT, RAY

pytestmark = pytest.mark.rig

ALL_REDUCE = """
    import torch
    from torch import distributed

    distributed.init_process_group("gloo")
    total = torch.tensor([{term}])
    distributed.all_reduce(total)
    print("sum", total.item(), "of", distributed.get_world_size())
    distributed.destroy_process_group()
"""
TORCHRUN = "torchrun --nnodes $MUSTER_NUM_NODES --node-rank $MUSTER_NODE_RANK --master-addr train-0 train.py"
# torchrun would import PyTorch a second time.
DIRECT = (
    "MASTER_ADDR=$MUSTER_HEAD_IP MASTER_PORT=29500 RANK=$MUSTER_NODE_RANK WORLD_SIZE=$MUSTER_NUM_NODES python train.py"
)


def sums(result):
    return {rank: [line for line in lines if line.startswith("sum")] for rank, lines in result.by_rank().items()}


def test_an_all_reduce_goes_through_a_clusters_whole_life(lab, k):
    k.restrict()
    began = k.contents()
    lab.write("work/train.py", ALL_REDUCE.format(term="distributed.get_rank() + 1"))
    lab.spec(resources=resources(ML), num_nodes=2, workdir="work", run=TORCHRUN)
    planned = lab.planned(env={"KUBECONFIG": "/nonexistent"})
    assert planned.keys() == {"train.peers", "train.node[0]", "train.node[1]", "train.sync", "train.run"}
    assert sums(lab.apply()) == {rank: ["sum 3 of 2"] for rank in range(2)}
    assert lab.planned("--refresh") == {}
    first = k.uids()

    lab.write("work/train.py", ALL_REDUCE.format(term="10 * distributed.get_rank() + 10"))
    lab.edit(run=DIRECT)
    assert lab.planned() == {"train.sync": "sync", "train.run": "run"}
    assert sums(lab.apply()) == {rank: ["sum 30 of 2"] for rank in range(2)}

    lab.edit(num_nodes=4)
    assert sums(lab.apply()) == {rank: ["sum 100 of 4"] for rank in range(4)}
    assert first.items() < k.uids().items() and sorted(k.pods()) == [f"train-{rank}" for rank in range(4)]
    assert lab.planned() == {}

    launch = "mpirun -H train-1,train-3 --bind-to none bash -c 'echo $OMPI_COMM_WORLD_RANK $HOSTNAME $UID'"
    assert sorted(lab.shell(launch, "--ranks", "0").out.replace("[rank 0] ", "").splitlines()) == [
        "0 train-1 1000",
        "1 train-3 1000",
    ]
    lab.run("destroy", "train", "-y")
    assert k.contents() == began


def test_a_ray_file_runs_in_pods_of_its_docker_image(lab, k):
    k.restrict()
    file = yaml.safe_load((CHECKOUT / "examples/ray/ray.yaml").read_text())
    file["available_node_types"]["cpu"] |= {"min_workers": 1}
    small = " --object-store-memory=80000000"
    file["head_start_ray_commands"] = [file["head_start_ray_commands"][1] + small]
    file["worker_start_ray_commands"] = [file["worker_start_ray_commands"][1] + small]
    # Ray asks the clouds' metadata addresses, whatever it is told.
    envs = {"RAY_USAGE_STATS_ENABLED": 0, "http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9"}
    envs["RAY_LOG_TO_DRIVER"] = 0  # that thread of Ray's can print a traceback as a short script exits
    file |= {"setup_commands": [], "head_setup_commands": [], "docker": {"image": ML, "container_name": "ray"}}
    lab.write("ray.yaml", yaml.safe_dump(file | {"envs": envs | {"RAY_grpc_enable_http_proxy": 0}}))
    lab.write("squares.py", (CHECKOUT / "examples/ray/squares.py").read_text())
    requests = '{requests = {cpu = "10m", memory = "10Mi"}}'
    lab.write("muster.toml", f"[kubernetes.pod_config.spec]\ncontainers = [{{resources = {requests}}}]\n")

    lab.run("apply", "ray.yaml", "-y", "--cloud", "k8s")
    said = lab.run("exec", "ray", "--ranks", "0", "--", RAY / "bin/python", "squares.py")
    assert "2 nodes, and the sum is 285" in said.out
    assert lab.run("plan", "ray.yaml", "--cloud", "kubernetes", "--detailed-exitcode").out == "No changes.\n"
