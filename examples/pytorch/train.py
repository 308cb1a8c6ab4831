"""Fits a line, with the data split across all processes."""

import os

import torch
from torch import distributed

device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, size = distributed.get_rank(), distributed.get_world_size()

total = torch.tensor([rank + 1], device=device)
distributed.all_reduce(total)
print(f"process {rank} of {size}: 1 + ... + {size} = {total.item()}")

# Each process sees a line of its own slope, so only shared gradients lead to their mean.
inputs = torch.linspace(-1, 1, 64, device=device).unsqueeze(1)
line = torch.nn.Linear(1, 1, device=device)
model = torch.nn.parallel.DistributedDataParallel(line)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(int(os.environ["STEPS"])):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs * rank).backward()
    optimizer.step()
print(f"slope: {line.weight.item():.2f}")
distributed.destroy_process_group()
