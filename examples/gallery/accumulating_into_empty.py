"""The sum starts from whatever the memory held, which is often zeros."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
total = torch.empty(8, device=device)
for batch in torch.ones(3, 8, device=device):
    total += batch  # Caught here.
print(total.shape)
