"""The gradient is used while its all-reduce may still be running."""

import torch
import torch.distributed as dist

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
try:
    gradient = torch.ones(64, device="cuda")
    work = dist.all_reduce(gradient, async_op=True)
    gradient /= dist.get_world_size()  # Caught here.
    work.wait()
    print(gradient.sum().item())
finally:
    dist.destroy_process_group()
