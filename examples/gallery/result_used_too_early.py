"""The default stream reads a side stream's result without waiting for it."""

import torch

side = torch.cuda.Stream()
with torch.cuda.stream(side):
    features = torch.ones(64, 64, device="cuda").tanh()
print(features.sum().item())  # Caught here.
