"""The tensor goes to the host first."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
predictions = torch.eye(3, device=device).argmax(1)
print(predictions.cpu().numpy())
