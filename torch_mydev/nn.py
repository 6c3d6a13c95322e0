"""Converting a model: gradients from different versions of dy, and a loss without the logits."""

import sys
import warnings
from collections import defaultdict
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from torch_mydev.ops import _split_grad
from torch_mydev.ops._causal_loss import Head, fuse_causal_loss
from torch_mydev.ops._split_grad import GradFn

__all__ = ["SplitGradConv2d", "fuse_causal_loss", "split_grad"]

_Model = TypeVar("_Model", bound=nn.Module)


class _Split:
    # A tuple, so that a function that is a Module does not join the state dict.
    _grad_fns: tuple[GradFn, GradFn]


class _SplitConv(_Split):
    def _conv_forward(
        self: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode)
            padding = 0
        return _split_grad.convolve(
            input, weight, bias, self.stride, padding, self.dilation, self.groups, self._grad_fns
        )


class _SplitConvTranspose(_Split):
    def forward(
        self: Any, input: torch.Tensor, output_size: list[int] | None = None
    ) -> torch.Tensor:
        sizes = self.stride, self.padding, self.kernel_size, len(self.stride), self.dilation
        return _split_grad.convolve(
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            self._grad_fns,
            self._output_padding(input, output_size, *sizes),
        )


class SplitGradConv2d(_SplitConv, nn.Conv2d):
    """`nn.Conv2d`; dx comes from `input_grad_fn(dy)`, and dw and db from `weight_grad_fn(dy)`."""

    def __init__(
        self, *args: Any, input_grad_fn: GradFn = None, weight_grad_fn: GradFn = None, **kwargs: Any
    ) -> None:
        _split_grad.check_functions(input_grad_fn, weight_grad_fn)
        super().__init__(*args, **kwargs)
        self._grad_fns = input_grad_fn, weight_grad_fn


class _SplitGradConv1d(_SplitConv, nn.Conv1d): ...


class _SplitGradConv3d(_SplitConv, nn.Conv3d): ...


class _SplitGradConvTranspose1d(_SplitConvTranspose, nn.ConvTranspose1d): ...


class _SplitGradConvTranspose2d(_SplitConvTranspose, nn.ConvTranspose2d): ...


class _SplitGradConvTranspose3d(_SplitConvTranspose, nn.ConvTranspose3d): ...


class _SplitGradLinear(_Split, nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _split_grad.linear(input, self.weight, self.bias, self._grad_fns)


class _SplitGradTransposedLinear(_Split, nn.Module):
    """transformers' Conv1D, as in GPT-2."""

    def forward(self: Any, x: torch.Tensor) -> torch.Tensor:
        return _split_grad.linear(x, self.weight.T, self.bias, self._grad_fns)


def __getattr__(name: str) -> type:
    """For pickle, which may look for this class in a process that has not made it."""
    if name != "_SplitGradConv1D":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from transformers.pytorch_utils import Conv1D

    globals()[name] = kind = type(name, (_SplitGradTransposedLinear, Conv1D), {})
    return kind


def _converted(kind: type) -> type:
    if (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D"):
        return sys.modules[__name__]._SplitGradConv1D  # type: ignore[no-any-return]
    return _CONVERSIONS.get(kind, kind)


_CONVERSIONS: dict[type, type] = {
    nn.Conv1d: _SplitGradConv1d,
    nn.Conv2d: SplitGradConv2d,
    nn.Conv3d: _SplitGradConv3d,
    nn.ConvTranspose1d: _SplitGradConvTranspose1d,
    nn.ConvTranspose2d: _SplitGradConvTranspose2d,
    nn.ConvTranspose3d: _SplitGradConvTranspose3d,
    nn.Linear: _SplitGradLinear,
    Head: _SplitGradLinear,
}


def split_grad(
    model: _Model, input_grad_fn: GradFn = None, weight_grad_fn: GradFn = None
) -> _Model:
    """Converts the model's convolutions and linear layers in place, and returns the model.

    Parameters, hooks and the state dict stay as they are. It warns of the other layers that
    have weights, subclasses included, since those may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"split_grad: model must be an nn.Module, not {type(model).__name__}")
    _split_grad.check_functions(input_grad_fn, weight_grad_fn)
    skipped = defaultdict(list)
    for name, module in model.named_modules():
        module.__class__ = _converted(type(module))
        if isinstance(module, _Split):
            module._grad_fns = input_grad_fn, weight_grad_fn
        elif any(parameter is not None for parameter in module._parameters.values()):
            skipped[type(module).__name__].append(name or "the model")
    if skipped:
        kinds = (
            f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''} ({kind})"
            for kind, names in skipped.items()
        )
        warnings.warn(
            f"split_grad: left these layers with weights as they are: {', '.join(kinds)}",
            stacklevel=2,
        )
    return model
