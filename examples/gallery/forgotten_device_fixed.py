"""The positions are made where the lengths are."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
lengths = torch.tensor([2, 3], device=device)
mask = torch.arange(4, device=lengths.device) < lengths[:, None]
print(mask.sum().item())
