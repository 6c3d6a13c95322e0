"""record_stream keeps the memory until the side stream is done."""

import torch

side = torch.cuda.Stream()
weights = torch.ones(1024, device="cuda")
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    total = weights.sum()
weights.record_stream(side)
del weights
scratch = torch.zeros(1024, device="cuda")
torch.cuda.synchronize()
print(total.item())
