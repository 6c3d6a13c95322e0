"""wait() comes before the use."""

import torch
import torch.distributed as dist

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
try:
    gradient = torch.ones(64, device="cuda")
    work = dist.all_reduce(gradient, async_op=True)
    work.wait()
    gradient /= dist.get_world_size()
    print(gradient.sum().item())
finally:
    dist.destroy_process_group()
