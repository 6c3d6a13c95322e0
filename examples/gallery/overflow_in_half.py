"""On a GPU the model runs in float16, which ends at 65504. Needs MYDEV_SANITIZE=nan."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.float16 if device == "cuda" else torch.float32
activations = torch.full((1024,), 10.0, device=device, dtype=dtype)
norm = activations.square().sum().sqrt()  # Caught here.
print(norm.item())
