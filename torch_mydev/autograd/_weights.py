"""Which saved tensors are weights, which no built-in policy packs."""

from typing import Any

import torch

from torch_mydev.autograd._op_keys import modules_around

_PRODUCTS = frozenset(
    f"aten::{name}" for name in "mm addmm bmm baddbmm mv addmv convolution _grouped_mm".split()
)
_DEPTH = 4  # Of the ops that may make a weight: weight_norm's, a cast and a transpose, say.


def is_weight(tensor: torch.Tensor, ops: list[str]) -> bool:
    """Also a view of a parameter, a copy of one, and what a parametrization makes of one."""
    base = tensor if tensor._base is None else tensor._base
    if isinstance(base, torch.nn.Parameter) or _is_replica(base.grad_fn):
        return True
    if base.is_nested:
        return False
    if base.grad_fn is not None:
        sizes = _sizes_of_sources(base.grad_fn, _DEPTH)
        is_cast = base.grad_fn.name() == "ToCopyBackward0"
        return (is_cast or not _PRODUCTS.isdisjoint(ops)) and base.numel() in (sizes or ())
    if base.requires_grad or _PRODUCTS.isdisjoint(ops):
        return False
    # A frozen one's copy has no history. Under autocast, the only other factor with none is the
    # input of the first layer that is trained.
    if torch.is_autocast_enabled(tensor.device.type):
        return True
    module = next(modules_around(), None)
    own = [] if module is None else [*module.parameters(False), *module.buffers(False)]
    return any(weight.shape == base.shape for weight in own)


def _is_replica(node: Any) -> bool:
    return node is not None and node.name() == "BroadcastBackward"


def _sizes_of_sources(node: Any, depth: int) -> set[int] | None:
    """None unless the node's history is short, and begins in parameters alone."""
    if hasattr(node, "variable"):
        return {node.variable.numel()} if isinstance(node.variable, torch.nn.Parameter) else None
    if depth == 0 or node.name().startswith(("Mm", "Addmm", "Convolution", "Embedding")):
        return None
    sizes: set[int] = set()
    for source, _ in node.next_functions:
        found = set() if source is None else _sizes_of_sources(source, depth - 1)
        if found is None:
            return None
        sizes |= found
    return sizes
