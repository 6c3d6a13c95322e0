"""A training loop under accelerate, which finds the device itself. Needs the `accelerate` extra."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torch_mydev  # noqa: F401


def train(accelerator: Accelerator):
    torch.manual_seed(0)
    x = torch.randn(256, 8)
    loader = DataLoader(TensorDataset(x, x[:, :3].argmax(dim=1)), batch_size=32)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    losses = []
    for _ in range(3):
        for inputs, labels in loader:
            loss = nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    model, losses = train(Accelerator(mixed_precision="bf16"))
    print(f"{next(model.parameters()).device}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")
