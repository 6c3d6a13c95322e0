"""What `make bench` times. Each workload takes a device and returns one step to repeat."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

Step = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[str], Step]
    target: float | None = None  # The most that device time / CPU time may be.


def add(size: int) -> Callable[[str], Step]:
    def make(device: str) -> Step:
        a, b = torch.randn(size).to(device), torch.randn(size).to(device)
        return lambda: a + b

    return make


def matmul(device: str) -> Step:
    a, b = torch.randn(1024, 1024).to(device), torch.randn(1024, 1024).to(device)
    return lambda: a @ b


def cross_entropy(rows: int, classes: int, dtype: torch.dtype) -> Callable[[str], Step]:
    def make(device: str) -> Step:
        logits = torch.randn(rows, classes).to(device, dtype).requires_grad_()
        target = torch.randint(classes, (rows,)).to(device)
        return lambda: torch.autograd.grad(F.cross_entropy(logits, target), logits)

    return make


def rms_norm(device: str) -> Step:
    x, grad = (
        torch.randn(4096, 1024).to(device).requires_grad_(),
        torch.randn(4096, 1024).to(device),
    )
    weight = torch.randn(1024).to(device).requires_grad_()
    return lambda: torch.autograd.grad(F.rms_norm(x, (1024,), weight), (x, weight), grad)


def training(
    model: nn.Module, inputs: torch.Tensor, target: torch.Tensor, device: str, compiled: bool
) -> Step:
    model, inputs, target = model.to(device), inputs.to(device), target.to(device)
    # A fixed batch is soon learnt, and the gradients then shrink into slow denormal numbers.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def loss() -> torch.Tensor:
        return F.cross_entropy(model(inputs), target)

    forward = torch.compile(loss, fullgraph=True) if compiled else loss

    def step() -> None:
        optimizer.zero_grad()
        forward().backward()
        optimizer.step()

    return step


def mlp(device: str, compiled: bool = False) -> Step:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    return training(model, torch.randn(64, 784), torch.randint(10, (64,)), device, compiled)


def cnn(device: str, compiled: bool = False) -> Step:
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 8 * 8, 10)),
    )
    return training(model, torch.randn(64, 3, 32, 32), torch.randint(10, (64,)), device, compiled)


def language_model(device: str, compiled: bool = False) -> Step:
    vocabulary, width = 32000, 256
    model = nn.Sequential(
        nn.Embedding(vocabulary, width),
        *(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(2)),
        nn.Linear(width, vocabulary),
        nn.Flatten(0, 1),
    )
    tokens = torch.randint(vocabulary, (8, 129))
    return training(model, tokens[:, :-1], tokens[:, 1:].flatten(), device, compiled)


WORKLOADS = [
    Workload("add, 8 elements", add(8), 1.6),
    Workload("add, 16M elements", add(1 << 24)),
    Workload("mm, 1024 x 1024", matmul),
    Workload("cross-entropy, 2048 x 32000", cross_entropy(2048, 32000, torch.float32), 0.25),
    Workload("cross-entropy, 1000 x 50257, bfloat16", cross_entropy(1000, 50257, torch.bfloat16)),
    Workload("cross-entropy, 256 x 1000", cross_entropy(256, 1000, torch.float32)),
    Workload("rms_norm, 4096 x 1024", rms_norm),
    Workload("training step, MLP", mlp, 1.1),
    Workload("training step, CNN", cnn, 1.1),
    Workload("training step, language model", language_model, 1.1),
    Workload("compiled step, MLP", partial(mlp, compiled=True), 1.05),
    Workload("compiled step, CNN", partial(cnn, compiled=True), 1.05),
    Workload("compiled step, language model", partial(language_model, compiled=True), 1.05),
]
