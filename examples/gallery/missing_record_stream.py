"""A tensor is freed while a side stream reads it, and the next tensor gets its memory."""

import torch

side = torch.cuda.Stream()
weights = torch.ones(1024, device="cuda")
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    total = weights.sum()
del weights
scratch = torch.zeros(1024, device="cuda")  # Caught here.
torch.cuda.synchronize()
print(total.item())
