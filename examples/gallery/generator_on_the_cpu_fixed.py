"""The generator is the tensor's device's."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
generator = torch.Generator(device).manual_seed(0)
noise = torch.randn(4, device=device, generator=generator)
print(noise.shape)
