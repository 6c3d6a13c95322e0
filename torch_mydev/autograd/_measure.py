"""What each key of a `save_policy` costs and saves."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from torch_mydev._toolkit.tables import table
from torch_mydev.autograd._policies import Policy
from torch_mydev.autograd._report import Report
from torch_mydev.autograd._save_policy import policy_for_one_label

_ALL = "all"


@dataclass
class Cost:
    error: float  # The norm of the gradients' change ÷ their norm.
    bytes_saved: int


class Costs(dict[str, Cost]):
    """For each key alone, and for `"all"` of them at once."""

    def __str__(self) -> str:
        rows = [(name, f"{c.error:.2%}", f"{c.bytes_saved:,}") for name, c in self.items()]
        return table(("key", "gradient error", "bytes saved"), rows)


def measure_policy(
    model: torch.nn.Module,
    loss: Callable[[], torch.Tensor],
    policies: Mapping[Any, Policy | None] | None = None,
    default: Policy | None = None,
) -> Costs:
    """Runs `loss()` and its backward under each key of that `save_policy` in turn.

    Where only the default applies, each op is a key. Every run has the same random numbers, and
    leaves the model's buffers and gradients as they were.
    """
    if not isinstance(model, torch.nn.Module) or not callable(loss):
        raise TypeError("measure_policy: give a model, and a function that returns its loss")
    parameters = [p for p in model.parameters() if p.requires_grad]
    if not parameters:
        raise ValueError("measure_policy: no parameter of the model needs a gradient")

    def run(context: Any) -> tuple[list[torch.Tensor], Report]:
        with _left_as_found(model), torch.enable_grad():
            with context as report:
                value = loss()
            with _leaving_others(value, parameters):
                value.backward()  # A reentrant checkpoint allows no other way.
            return [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters], report

    def cost(label: str | None) -> tuple[Cost, Report]:
        grads, report = run(policy_for_one_label(policies, default, label))
        error = _norm([a - b for a, b in zip(grads, exact, strict=True)]) / (_norm(exact) or 1)
        return Cost(error, sum(r.bytes_before - r.bytes_after for r in report.values())), report

    exact = run(contextlib.nullcontext())[0]
    whole, report = cost(None)
    labels = [label for label, row in report.items() if row.bytes_after != row.bytes_before]
    costs = {label: cost(label)[0] for label in labels}
    return Costs([*sorted(costs.items(), key=lambda item: -item[1].bytes_saved), (_ALL, whole)])


@contextlib.contextmanager
def _leaving_others(loss: torch.Tensor, parameters: list[Any]) -> Iterator[None]:
    """The gradients of the loss's other leaves stay as they are."""
    nodes: list[Any] = [loss.grad_fn]
    seen: set[Any] = {None}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += (source for source, _ in node.next_functions)
    others = {node.variable for node in seen if hasattr(node, "variable")} - set(parameters)
    grads = {leaf: leaf.grad for leaf in others}
    for leaf in others:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, grad in grads.items():
            leaf.grad = grad


def _norm(tensors: list[torch.Tensor]) -> float:
    dense = (t.coalesce().values() if t.is_sparse else t for t in tensors)
    return math.hypot(*(float(torch.linalg.vector_norm(t.abs().float())) for t in dense))


@contextlib.contextmanager
def _left_as_found(model: torch.nn.Module) -> Iterator[None]:
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    grads = [(p, p.grad) for p in model.parameters()]
    devices = {p.device for p, _ in grads if not p.is_cpu}
    kind = next((device.type for device in devices), "cpu")
    model.zero_grad()
    try:
        with torch.random.fork_rng([device.index for device in devices], device_type=kind):
            yield
    finally:
        for buffer, old in buffers:
            buffer.detach().copy_(old)
        for parameter, grad in grads:
            parameter.grad = grad
