"""A helper tensor is made with no device. On the CPU that is the right one."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
lengths = torch.tensor([2, 3], device=device)
mask = torch.arange(4) < lengths[:, None]  # Caught here.
print(mask.sum().item())
