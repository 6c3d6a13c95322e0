"""The step waits for its batch, but the next copy does not wait for the step."""

import torch

compute, copier = torch.cuda.current_stream(), torch.cuda.Stream()
batch, total = torch.zeros(64, device="cuda"), torch.zeros((), device="cuda")
copier.wait_stream(compute)
for source in torch.ones(3, 64).pin_memory():
    with torch.cuda.stream(copier):
        batch.copy_(source, non_blocking=True)  # Caught here.
    compute.wait_stream(copier)
    total += batch.sum()
print(total.item())
