"""The ops behind linear_cross_entropy, and its derivatives."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_mydev._toolkit.autocast import no_autocast
from torch_mydev._toolkit.reading import can_be_read
from torch_mydev._toolkit.saving import plain_saving
from torch_mydev.ops._library import (
    below_autograd,
    define,
    differentiate,
    formula_gradients,
    is_differentiated,
)
from torch_mydev.ops._linear_cross_entropy_tiles import MaybeTensor, Sweep


def divisor(target: Tensor, weight: MaybeTensor, reduction: str, ignore_index: int) -> Tensor | int:
    if reduction != "mean":
        return 1
    if target.is_floating_point():
        return target.shape[0] * target.shape[2:].numel()
    counted = target != ignore_index
    if weight is None:
        return counted.sum()
    weights = weight[target.clamp(0, len(weight) - 1)]  # The loss reports a target out of range.
    return weights.where(counted, 0).sum(dtype=torch.promote_types(weight.dtype, torch.float32))


def reduced(losses: Tensor, *arguments: Any) -> Tensor:
    """Takes the op's arguments after each row's loss."""
    input, _, _, target, weight, reduction, ignore_index, _, autocast = arguments[:9]
    if reduction != "none":
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        losses = total / divisor(target, weight, reduction, ignore_index)
    dtypes = [t.dtype for t in (input, target, weight) if t is not None and t.is_floating_point()]
    return losses.to(
        functools.reduce(torch.promote_types, dtypes, torch.float32 if autocast else input.dtype)
    )


def formula(*arguments: Any) -> Tensor:
    """The op from all the logits at once."""
    input, matrix, bias, target, weight, _, ignore_index, smoothing, autocast = arguments[:9]
    with torch.autocast(input.device.type, autocast, autocast is not None, cache_enabled=False):
        logits = F.linear(input, matrix.flatten(0, -2), None if bias is None else bias.flatten())
        losses = F.cross_entropy(
            logits.unflatten(1, matrix.shape[:-1]),
            target,
            weight,
            ignore_index=ignore_index,
            reduction="none",
            label_smoothing=smoothing,
        )
    return reduced(losses, *arguments)


def _linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    bias: MaybeTensor,
    target: Tensor,
    weight: MaybeTensor,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    autocast: torch.dtype | None,
    chunk: int = 0,
) -> Tensor:
    tensors = input, linear_weight, bias, target, weight
    options = reduction, ignore_index, label_smoothing, autocast, chunk
    losses = _sweep_op(*tensors, input.new_ones(()), [False] * len(tensors), *options[1:])[0]
    return reduced(losses, *tensors, *options)


def _linear_cross_entropy_sweep(
    input: Tensor,
    linear_weight: Tensor,
    bias: MaybeTensor,
    target: Tensor,
    weight: MaybeTensor,
    grad: Tensor,
    wanted: list[bool],
    ignore_index: int,
    label_smoothing: float,
    autocast: torch.dtype | None,
    chunk: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Sweep.run(), with an empty gradient where none is wanted."""
    tensors = input, linear_weight, bias, target, weight
    options = ignore_index, label_smoothing, autocast or input.dtype, chunk
    with torch.no_grad(), no_autocast(input):
        losses, grads = Sweep(*tensors, wanted, *options).run(grad)
    return losses, *(losses.new_empty(0) if one is None else one for one in grads)  # type: ignore[return-value]


def _fake_sweep(*arguments: Any) -> tuple[Tensor, ...]:
    input, wanted = arguments[0], arguments[6]
    losses = input.new_empty(input.shape[0], dtype=torch.promote_types(input.dtype, torch.float32))
    pairs = zip(arguments, wanted, strict=False)
    return losses, *(t.new_empty(t.shape) if want else losses.new_empty(0) for t, want in pairs)


def _versions(tensors: tuple[MaybeTensor, ...]) -> list[int]:
    return [tensor._version for tensor in tensors if tensor is not None]


def _row_grad(grad: Tensor, *arguments: Any) -> Tensor:
    """That of each row's loss, for the result's."""
    return grad.to(torch.promote_types(grad.dtype, torch.float32)) / divisor(*arguments[3:7])


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        tensors, ctx.options, input = arguments[:5], arguments[5:], arguments[0]
        # A scalar loss's gradients are known now, up to a factor, which saves computing the logits
        # again. Not in float16, where they would underflow without a GradScaler's factor.
        ctx.is_early = arguments[5] != "none" and (arguments[8] or input.dtype) != torch.float16
        wanted = [
            want and (ctx.is_early or i == 0) for i, want in enumerate(ctx.needs_input_grad[:5])
        ]
        grad = _row_grad(input.new_ones(()), *arguments)
        losses, *grads = below_autograd(_sweep_op, *tensors, grad, wanted, *ctx.options[1:])
        # Autograd refuses to save a tensor from inference mode, such as a frozen model's output.
        tensors = tuple(t.clone() if t is not None and t.is_inference() else t for t in tensors)
        ctx.versions = _versions(tensors)
        ctx.save_for_backward(*tensors, *grads)
        return reduced(losses, *arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad
        tensors, grad_input, others = saved[:5], saved[5], saved[6:]
        arguments, is_late = (*tensors, *ctx.options), any(wanted[1:]) and not ctx.is_early
        # Autograd skips this check under hooks, and finished gradients have no need of it.
        if (is_late or is_differentiated(grad)) and _versions(tensors) != ctx.versions:
            raise RuntimeError(
                "linear_cross_entropy: an input that backward needs has been modified by an "
                "inplace operation"
            )
        if is_differentiated(grad):
            return formula_gradients(formula, arguments, wanted, grad)
        row_grad = _row_grad(grad, *arguments)
        if is_late:
            others = _sweep_op(*tensors, row_grad, [False, *wanted[1:5]], *ctx.options[1:])[2:]
        if not tensors[3].is_floating_point():  # With no row that counts, it is infinite.
            row_grad = row_grad.where(tensors[3] != ctx.options[1], 0)
        found = [_scaled(grad_input, row_grad[..., None]) if wanted[0] else None]
        for one, want in zip(others, wanted[1:], strict=False):
            found.append((one if is_late else _scaled(one, grad)) if want else None)
        return *found, *[None] * len(ctx.options)


def _scaled(saved: Tensor, factor: Tensor) -> Tensor:
    """In place, unless the graph is kept, or this backward is traced or batched."""
    is_last_use = not torch._C._autograd._get_current_graph_task_keep_graph()
    is_plain = type(factor) is Tensor and not torch._C._functorch.is_legacy_batchedtensor(factor)
    if not (is_last_use and is_plain) or torch._C._len_torch_dispatch_stack():
        return (saved * factor).to(saved.dtype)
    is_one = factor.dim() == 0 and not factor.is_meta and can_be_read(factor) and factor == 1
    return saved if is_one else saved.mul_(factor)


def _first_order(*arguments: Any) -> Any:
    # Part of what is saved is gradients, which the caller's hooks must not take for activations.
    with plain_saving():
        return _LinearCrossEntropy.apply(*arguments, *(0,) * (10 - len(arguments)))


def _fake(*arguments: Any) -> Tensor:
    return reduced(arguments[0].new_empty(arguments[0].shape[0]), *arguments)


_sweep_op = define(_linear_cross_entropy_sweep, _fake_sweep)
loss_op = define(_linear_cross_entropy, _fake)
differentiate(loss_op, _first_order, formula)
