"""The default stream waits for the side stream."""

import torch

side = torch.cuda.Stream()
with torch.cuda.stream(side):
    features = torch.ones(64, 64, device="cuda").tanh()
torch.cuda.current_stream().wait_stream(side)
print(features.sum().item())
