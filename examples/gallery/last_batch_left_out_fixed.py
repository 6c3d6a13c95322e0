"""The loop takes the short batch too."""

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
inputs = torch.ones(10, device=device)
scores = torch.empty_like(inputs)
for start in range(0, len(inputs), 4):
    scores[start : start + 4] = inputs[start : start + 4] * 2
print(scores.mean().shape)
