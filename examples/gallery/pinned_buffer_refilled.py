"""The host refills a pinned buffer that the last upload may still be reading."""

import torch

staging = torch.empty(64, pin_memory=True)
batches = []
for step in range(3):
    staging.fill_(step)  # Caught here.
    batches.append(staging.to("cuda", non_blocking=True))
print(torch.stack(batches).sum().item())
