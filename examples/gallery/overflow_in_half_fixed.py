"""The squares are summed in float32."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.float16 if device == "cuda" else torch.float32
activations = torch.full((1024,), 10.0, device=device, dtype=dtype)
norm = activations.square().sum(dtype=torch.float32).sqrt()
print(norm.item())
