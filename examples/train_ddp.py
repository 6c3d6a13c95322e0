"""Fits a line on several ranks: torchrun --nproc-per-node 4 examples/train_ddp.py"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import torch_mydev  # noqa: F401

dist.init_process_group()
torch.accelerator.set_device_index(dist.get_node_local_rank())

model = DistributedDataParallel(torch.nn.Linear(3, 1, bias=False).to("mydev"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
slopes = torch.tensor([[1.0], [2.0], [3.0]], device="mydev")
torch.manual_seed(dist.get_rank())  # Each rank draws its own batches.
for _ in range(40):
    x = torch.randn(32, 3, device="mydev")
    optimizer.zero_grad()
    F.mse_loss(model(x), x @ slopes).backward()
    optimizer.step()

if dist.get_rank() == 0:
    print("slopes:", *(f"{slope:.2f}" for slope in model.module.weight[0].tolist()))
dist.destroy_process_group()
