"""The side stream waits for the default stream."""

import torch

side = torch.cuda.Stream()
batch = torch.ones(64, 64, device="cuda").tanh()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    norm = batch.norm()
    print(norm.item())
