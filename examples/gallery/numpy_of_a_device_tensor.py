"""NumPy can't read a device's memory."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
predictions = torch.eye(3, device=device).argmax(1)
print(predictions.numpy())  # Caught here.
