"""A side stream reads an input that the default stream may still be writing."""

import torch

side = torch.cuda.Stream()
batch = torch.ones(64, 64, device="cuda").tanh()
with torch.cuda.stream(side):
    norm = batch.norm()  # Caught here.
    print(norm.item())
