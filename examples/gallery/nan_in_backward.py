"""The loss is fine, but a distance of 0 has no gradient. Needs MYDEV_SANITIZE=nan."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
points = torch.eye(3, device=device, requires_grad=True)
squares = (points[:, None] - points).square().sum(2)
distances = squares.sqrt()  # Caught here.
distances.sum().backward()
print(distances.sum().item())
