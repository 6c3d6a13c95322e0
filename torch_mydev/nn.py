"""Modules whose input and parameters get their gradients from different versions of dy."""

import warnings
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from torch_mydev.ops import _split_grad
from torch_mydev.ops._split_grad import GradFn

__all__ = ["SplitGradConv2d", "split_grad"]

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


_CONVERSIONS: dict[type, type] = {
    nn.Conv1d: _SplitGradConv1d,
    nn.Conv2d: SplitGradConv2d,
    nn.Conv3d: _SplitGradConv3d,
    nn.ConvTranspose1d: _SplitGradConvTranspose1d,
    nn.ConvTranspose2d: _SplitGradConvTranspose2d,
    nn.ConvTranspose3d: _SplitGradConvTranspose3d,
    nn.Linear: _SplitGradLinear,
}


def split_grad(
    model: _Model, input_grad_fn: GradFn = None, weight_grad_fn: GradFn = None
) -> _Model:
    """Converts the model's convolutions and linear layers in place, and returns the model.

    Parameters, hooks and the state dict stay as they are. It warns of subclasses of those layers,
    which it leaves alone, since they may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"split_grad: model must be an nn.Module, not {type(model).__name__}")
    _split_grad.check_functions(input_grad_fn, weight_grad_fn)
    skipped = []
    for name, module in model.named_modules():
        module.__class__ = _CONVERSIONS.get(type(module), type(module))
        if isinstance(module, _Split):
            module._grad_fns = input_grad_fn, weight_grad_fn
        elif isinstance(module, tuple(_CONVERSIONS)):
            skipped.append(f"{name} ({type(module).__name__})")
    if skipped:
        warnings.warn(
            f"split_grad: left these subclasses as they are: {', '.join(skipped)}", stacklevel=2
        )
    return model
