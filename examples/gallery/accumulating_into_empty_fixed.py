"""The sum starts from zeros."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
total = torch.zeros(8, device=device)
for batch in torch.ones(3, 8, device=device):
    total += batch
print(total.shape)
