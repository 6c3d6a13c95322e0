"""The root never sees 0."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
points = torch.eye(3, device=device, requires_grad=True)
squares = (points[:, None] - points).square().sum(2)
distances = squares.clamp_min(1e-12).sqrt()
distances.sum().backward()
print(distances.sum().item())
