"""What `make bench-ops` times. Each workload takes a device and returns one step to repeat."""

import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from timing import Step
from torch import nn

GPT2 = "distilbert/distilgpt2"
VOCABULARY = 32000


@dataclass(frozen=True)
class Workload:
    name: str
    make: Callable[[str], Step]
    target: float | None = None  # The most that device time / CPU time may be.
    others: Mapping[str, Callable[[], Step]] = field(default_factory=dict)  # More baselines.


def elementwise(op: Callable[..., object], size: int) -> Callable[[str], Step]:
    def make(device: str) -> Step:
        return partial(op, torch.randn(size).to(device), torch.randn(size).to(device))

    return make


def matmul(device: str) -> Step:
    a, b = torch.randn(1024, 1024).to(device), torch.randn(1024, 1024).to(device)
    return lambda: a @ b


def cross_entropy(
    name: str, target: float, rows: int, classes: int, dtype: torch.dtype = torch.float32
) -> Workload:
    def make(device: str, loss: Callable[..., torch.Tensor] = F.cross_entropy) -> Step:
        logits = torch.randn(rows, classes).to(device, dtype).requires_grad_()
        labels = torch.randint(classes, (rows,)).to(device)
        return lambda: torch.autograd.grad(loss(logits, labels), logits)

    def traffic() -> Step:
        """Reads the logits twice and writes once, in memory that is already there."""
        logits = torch.randn(rows * classes * dtype.itemsize // 4).to("mydev")
        grad = torch.zeros_like(logits)
        return lambda: (logits.sum(), torch.neg(logits, out=grad))

    others = {"compiled CPU": lambda: make("cpu", torch.compile(F.cross_entropy)), "floor": traffic}
    return Workload(f"cross-entropy, {name}", make, target, others=others)


def rms_norm(device: str) -> Step:
    x, grad = (
        torch.randn(4096, 1024).to(device).requires_grad_(),
        torch.randn(4096, 1024).to(device),
    )
    weight = torch.randn(1024).to(device).requires_grad_()
    return lambda: torch.autograd.grad(F.rms_norm(x, (1024,), weight), (x, weight), grad)


def training(model: nn.Module, loss: Callable[[], torch.Tensor]) -> Step:
    # A fixed batch is soon learnt, and the gradients then shrink into slow denormal numbers.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def classifying(
    model: nn.Module, inputs: torch.Tensor, target: torch.Tensor, device: str, compiled: bool
) -> Step:
    model, inputs, target = model.to(device), inputs.to(device), target.to(device)

    def loss() -> torch.Tensor:
        return F.cross_entropy(model(inputs), target)

    return training(model, torch.compile(loss, fullgraph=True) if compiled else loss)


def mlp(device: str, compiled: bool = False) -> Step:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    return classifying(model, torch.randn(64, 784), torch.randint(10, (64,)), device, compiled)


def cnn(device: str, compiled: bool = False) -> Step:
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 8 * 8, 10)),
    )
    return classifying(
        model, torch.randn(64, 3, 32, 32), torch.randint(10, (64,)), device, compiled
    )


def transformer() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(VOCABULARY, 256),
        *(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(2)),
        nn.Linear(256, VOCABULARY),
        nn.Flatten(0, 1),
    )


def language_model(device: str, compiled: bool = False) -> Step:
    tokens = torch.randint(VOCABULARY, (8, 129))
    return classifying(transformer(), tokens[:, :-1], tokens[:, 1:].flatten(), device, compiled)


def small_language_model(device: str) -> Step:
    """Of characters. Its ops are short, so a cost for each call shows."""
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4))
    model = nn.Sequential(nn.Embedding(256, 128), *layers, nn.Linear(128, 256), nn.Flatten(0, 1))
    tokens = torch.randint(256, (8, 65))
    return classifying(model, tokens[:, :-1], tokens[:, 1:].flatten(), device, False)


def pretrained(device: str) -> Any:
    import transformers

    os.environ["USE_HUB_KERNELS"] = "0"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(GPT2).to(device)


def fine_tuning(device: str) -> Step:
    model, tokens = pretrained(device).train(), torch.randint(50257, (4, 128)).to(device)
    return training(model, lambda: model(tokens, labels=tokens).loss)


def generation(device: str) -> Step:
    model, prompt = pretrained(device), torch.randint(50257, (1, 8)).to(device)
    return partial(model.generate, prompt, do_sample=False, min_new_tokens=64, max_new_tokens=64)


WORKLOADS = [
    Workload("add, 8 elements", elementwise(operator.add, 8), 1.2),
    Workload("atan2, 8 elements", elementwise(torch.atan2, 8), 1.5),
    Workload("add, 16M elements", elementwise(operator.add, 1 << 24), 0.5),
    Workload("mm, 1024 x 1024", matmul, 1.05),
    cross_entropy("2048 x 32000", 0.167, 2048, 32000),
    cross_entropy("1000 x 50257, bfloat16", 0.3, 1000, 50257, torch.bfloat16),
    cross_entropy("256 x 1000", 0.6, 256, 1000),
    Workload("rms_norm, 4096 x 1024", rms_norm),
    Workload("training step, MLP", mlp, 1.0),
    Workload("training step, CNN", cnn, 0.85),
    Workload("training step, transformer", language_model, 0.65),
    Workload("fine-tuning step, distilgpt2", fine_tuning, 0.65),
    Workload("generation, distilgpt2", generation, 1.05),
    # Here the CPU is compiled too.
    Workload("compiled step, MLP", partial(mlp, compiled=True), 1.05),
    Workload("compiled step, CNN", partial(cnn, compiled=True), 1.05),
    Workload("compiled step, transformer", partial(language_model, compiled=True), 1.05),
]
