"""Classifies digits by a kernel density for each class, whose width leave-one-out learns."""

import torch
from sklearn.datasets import load_digits

from torch_mydev.ops import cdist_logsumexp

device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
images, labels = (torch.tensor(x, device=device) for x in load_digits(return_X_y=True))
known, new = images.float()[::2], images.float()[1::2]
# [class, 1, known]: each class's density has only its own images.
members = (labels[::2] == torch.arange(10, device=device)[:, None])[:, None]
log_width = torch.tensor(3.0, device=device, requires_grad=True)


def log_densities(points, **options):
    """[class, point], up to a constant. No matrix of distances is kept."""
    scale = -0.5 * torch.exp(-2 * log_width)
    sums = cdist_logsumexp(points, known, scale=scale, squared=True, mask=members, **options)
    return sums - points.shape[1] * log_width


optimizer = torch.optim.Rprop([log_width], lr=0.2)
for _ in range(15):
    optimizer.zero_grad()
    (-log_densities(known, exclude_self=True).logsumexp(0).mean()).backward()
    optimizer.step()

accuracy = (log_densities(new).argmax(0) == labels[1::2]).float().mean()
print(f"bandwidth {log_width.exp():.1f}, accuracy {accuracy:.1%}")
