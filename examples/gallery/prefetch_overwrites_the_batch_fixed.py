"""Each stream waits for the other."""

import torch

compute, copier = torch.cuda.current_stream(), torch.cuda.Stream()
batch, total = torch.zeros(64, device="cuda"), torch.zeros((), device="cuda")
for source in torch.ones(3, 64).pin_memory():
    copier.wait_stream(compute)
    with torch.cuda.stream(copier):
        batch.copy_(source, non_blocking=True)
    compute.wait_stream(copier)
    total += batch.sum()
print(total.item())
