"""A CPU generator can't fill a device's tensor."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
generator = torch.Generator().manual_seed(0)
noise = torch.randn(4, device=device, generator=generator)  # Caught here.
print(noise.shape)
