"""A linear layer's result, which is computed only if something asks for its values."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_mydev._toolkit.autocast import AutocastState
from torch_mydev._toolkit.saving import plain_saving

Layer = tuple[Tensor, Tensor, Tensor | None]  # The input, the weight and the bias.

# Wrappers such as DDP and FSDP look at each of a model's results in these ways.
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in "shape dtype device ndim requires_grad".split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.register_hook),
}


class LazyLogits(Tensor):
    """It has a node in the graph, through which the gradient of its values goes."""

    @staticmethod
    def __new__(cls, layer: Layer, autocast: AutocastState, dtype: torch.dtype) -> Any:
        shape = (*layer[0].shape[:-1], len(layer[1]))
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=layer[0].device)

    def __init__(self, layer: Layer, autocast: AutocastState, dtype: torch.dtype) -> None:
        self.layer, self.autocast = layer, autocast
        # A fused optimizer's step leaves the weight's version as it was.
        self.sample = layer[1].detach()[:, :1].clone()
        self.computed: Tensor | None = None

    def compute(self) -> Tensor:
        if self.computed is None:
            if not torch.allclose(self.sample, self.layer[1][:, :1], 0, 0, equal_nan=True):
                raise RuntimeError(
                    "fuse_causal_loss: the head has changed since these logits' forward pass; use "
                    "them before the optimizer's step"
                )
            with torch.enable_grad():
                self.computed = _Follow.apply(self, False)
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float and args[0].computed is None:
            return _Follow.apply(args[0], True)
        if func not in _NEED_NO_VALUES:
            args, kwargs = tree_map_only(cls, cls.compute, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda one: one.compute().detach(), (args, kwargs))
        return func(*args, **(kwargs or {}))


def lazy_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with plain_saving():  # The result holds them anyway.
        result: Tensor = _Linear.apply(input, weight, bias)
    return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        autocast = AutocastState(input.device.type)
        ctx.save_for_backward(input, weight)
        return LazyLogits((input, weight, bias), autocast, autocast.lowered(input[:0]).dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        return (
            grad @ weight.to(grad.dtype) if wanted[0] else None,
            rows.T @ input.flatten(0, -2).to(grad.dtype) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class _Follow(torch.autograd.Function):
    """Gives the values, or the same lazy logits in float32."""

    @staticmethod
    def forward(ctx: Any, logits: LazyLogits, stays_lazy: bool) -> Tensor:
        if stays_lazy:
            return LazyLogits(logits.layer, logits.autocast, torch.float32)
        with logits.autocast.restored():
            values = F.linear(*logits.layer).to(logits.dtype)
        return values.detach()  # Autograd would not let a view be changed in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
