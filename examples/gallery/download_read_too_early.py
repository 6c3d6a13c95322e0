"""A non_blocking copy to the host returns before the values are there."""

import torch

losses = torch.ones(8, device="cuda")
on_host = losses.to("cpu", non_blocking=True)
print(on_host.tolist())  # Caught here.
