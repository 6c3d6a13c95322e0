"""The host waits for the last upload."""

import torch

staging = torch.empty(64, pin_memory=True)
batches, uploaded = [], torch.cuda.Event()
for step in range(3):
    uploaded.synchronize()
    staging.fill_(step)
    batches.append(staging.to("cuda", non_blocking=True))
    uploaded.record()
print(torch.stack(batches).sum().item())
