"""A buffer moves with its module."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"


class Normalize(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.5, 0.4, 0.3]))

    def forward(self, x):
        return x - self.mean


print(Normalize().to(device)(torch.ones(2, 3, device=device)).sum().item())
