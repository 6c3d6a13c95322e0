"""`mydev demo`: trains a digit classifier on the device, and the same one on the CPU."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn

from torch_mydev import _backend
from torch_mydev._cli.arguments import positive

_REQUIRED_ACCURACY = 0.95
_BATCH_SIZE = 128


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("demo", help="train a digit classifier on the device and the CPU")
    parser.add_argument("--epochs", type=positive, default=12, help="default: %(default)s")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, ("sklearn", "tqdm"))):
        print("mydev demo needs two more packages: pip install scikit-learn tqdm", file=sys.stderr)
        return 1
    from sklearn.datasets import load_digits

    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images, dtype=torch.float32)[order].unsqueeze(1) / 16
    labels = torch.tensor(digits.target)[order]
    held_out = len(labels) // 5

    results = {}
    for device in (_backend.name, "cpu"):
        x, y = images.to(device), labels.to(device)
        # One untimed epoch keeps torch's lazy start-up out of the comparison.
        _train(x[held_out:], y[held_out:], epochs=1, show_progress=False)
        model, seconds = _train(x[held_out:], y[held_out:], arguments.epochs, show_progress=True)
        with torch.inference_mode():
            correct = model.eval()(x[:held_out]).argmax(1) == y[:held_out]
        results[device] = correct.float().mean().item(), seconds

    for device, (accuracy, seconds) in results.items():
        print(
            f"{device:<5} {accuracy:.1%} of {held_out} held-out images, trained in {seconds:.2f} s"
        )
    if results[_backend.name][0] < _REQUIRED_ACCURACY:
        print(f"mydev demo: the accuracy is under {_REQUIRED_ACCURACY:.0%}", file=sys.stderr)
        return 1
    return 0


def _train(
    images: torch.Tensor, labels: torch.Tensor, epochs: int, show_progress: bool
) -> tuple[nn.Module, float]:
    from tqdm import trange

    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(64 * 4 * 4, 10)),
    ).to(images.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    start = time.perf_counter()
    progress = trange(
        epochs, desc=f"{images.device.type:<5}", unit="epoch", disable=not show_progress
    )
    for _ in progress:
        for batch in torch.randperm(len(labels)).split(_BATCH_SIZE):
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        progress.set_postfix(loss=f"{loss.item():.3f}")
    return model, time.perf_counter() - start
