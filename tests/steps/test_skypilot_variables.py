"""What a SkyPilot task finds on local nodes."""

import shutil

import pytest

from muster.schemas.task.unsupported import PROVIDED
from tests.support.enclosure import with_framework
from tests.support.mirror import CHECKOUT, TORCH


@pytest.mark.slow
def test_the_pytorch_example_all_reduces_across_four_nodes(lab):
    shutil.copytree(CHECKOUT / "examples/pytorch", lab.project, dirs_exist_ok=True)
    story = '"$0" apply pytorch.yaml --cloud local -y --env GLOO_SOCKET_IFNAME=lo && "$0" destroy pytorch -y >&2'
    on_every_path = ["--ro-bind", lab.project / "sbin", "/usr/local/bin"]
    printed = lab.run(wrapper=[*with_framework(lab, TORCH, "torchrun"), *on_every_path, "sh", "-c", story]).by_rank()
    results = {
        rank: [line for line in lines if line.startswith(("process", "slope"))] for rank, lines in printed.items()
    }
    assert results == {rank: [f"process {rank} of 4: 1 + ... + 4 = 10", "slope: 1.50"] for rank in range(4)}
    assert not lab.node_folders()


def test_scripts_get_every_variable_that_validate_counts_on_and_the_secrets_of_an_env_file(lab):
    def reading(names):
        return "set -u; : " + " ".join(f"${name}" for name in names)

    lab.write(".env", "TOKEN=open-sesame\nSIZE=large\n")
    lab.spec(
        secrets={"TOKEN": None},
        setup=reading(name for name in PROVIDED if name != "SKYPILOT_INTERNAL_JOB_ID"),
        run=reading([*(name for name in PROVIDED if "_SETUP_" not in name), "SKY_NODE_RANK", "SKY_NODE_IPS"])
        + "; echo $SKY_NUM_GPUS_PER_NODE $SIZE $TOKEN ${#TOKEN}",
    )
    lab.run("plan", "train.yaml", "--env-file", ".env", "--out", "saved.plan")
    result = lab.apply("--env-file", ".env", env={"TOKEN": "older"})
    assert result.by_rank() == {0: ["0 large *** 11"]}
    kept = [lab.project / "saved.plan", *(path for path in lab.project.glob(".muster/**/*") if path.is_file())]
    assert "open-sesame" not in result.all and not [path for path in kept if b"open-sesame" in path.read_bytes()]
