"""Real PyTorch on two nodes, which saves into its workdir while its user edits, fetches and applies."""

import re

import pytest

from tests.support.enclosure import with_framework
from tests.support.mirror import TORCH

STEPS = 10
TRAIN = f"""
import os
from pathlib import Path

import torch
from torch import distributed

distributed.init_process_group("gloo")
model = torch.nn.Linear(1, 1)
checkpoint, saved = Path("out/last.ckpt"), [None]
if distributed.get_rank() == 0 and checkpoint.exists():
    saved = [torch.load(checkpoint)]
distributed.broadcast_object_list(saved)
first = saved[0]["step"] if saved[0] else 0
if saved[0]:
    model.load_state_dict(saved[0]["model"])
print("resumed at", first, "with edit", Path("edit").read_text().strip())
shared = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(shared.parameters(), lr=0.01)
for step in range(first + 1, first + {STEPS} + 1):
    optimizer.zero_grad()
    shared(torch.ones(4, 1)).square().mean().backward()
    optimizer.step()
    if distributed.get_rank() == 0:
        checkpoint.parent.mkdir(exist_ok=True)
        torch.save({{"step": step, "model": model.state_dict()}}, "out/draft")
        os.replace("out/draft", checkpoint)
distributed.destroy_process_group()
"""
# Without torchrun, which would import PyTorch a second time. The PyTorch example's test goes through it.
RUN = "WORLD_SIZE=2 RANK=$MUSTER_NODE_RANK MASTER_ADDR=$MUSTER_HEAD_IP MASTER_PORT=29500 python train.py"
# The nodes live in a network namespace that lasts for one command, so the whole story is one script.
STORY = """
set -e
muster=$0
edit() { echo "$1" > code/edit; }
fetch() { mkdir -p code/out && "$muster" cp train:sky_workdir/out/last.ckpt "${1:-code/out/last.ckpt}"; }
apply() { "$muster" apply train.yaml -y; }
edit 0; apply
edit 1; fetch; apply
edit 2; fetch older.ckpt; apply  # the project's copy is now behind the node's
edit 3; cp older.ckpt code/out/last.ckpt
if apply; then exit 1; fi
fetch; apply
edit 4; fetch; rm -r code/out; apply
edit 5; fetch; apply
"$muster" destroy train -y >&2
"""


@pytest.mark.slow
def test_five_rounds_of_edit_fetch_and_apply_never_resume_from_an_older_step(lab):
    lab.write("code/train.py", TRAIN)
    lab.spec(num_nodes=2, workdir="code", envs={"GLOO_SOCKET_IFNAME": "lo"}, run=RUN)
    on_every_path = ["--ro-bind", lab.project / "sbin", "/usr/local/bin"]
    result = lab.run(wrapper=[*with_framework(lab, TORCH, "torchrun"), *on_every_path, "sh", "-c", STORY])
    for rank in (0, 1):
        resumed = re.findall(r"resumed at (\d+) with edit (\d)", "\n".join(result.by_rank()[rank]))
        assert resumed == [(str(STEPS * edit), str(edit)) for edit in range(6)]
    assert result.err.count("Rank 0 has its own version of ~/sky_workdir/out/last.ckpt") == 1
