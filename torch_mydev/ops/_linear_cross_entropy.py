"""A linear layer and its cross-entropy, a few rows at a time."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch.autograd.function import once_differentiable

from torch_mydev._autocast import AutocastState, no_autocast
from torch_mydev._saving import plain_saving

# Each chunk of logits reads the whole weight, so it is large. Its loss is taken in blocks, whose
# gradients overwrite it, which keeps the two together under 64 MiB in float32.
_CHUNK_ELEMENTS = 13 << 20
_BLOCKS_A_CHUNK = 8

MaybeTensor = torch.Tensor | None


def linear_cross_entropy(
    input: torch.Tensor,
    linear_weight: torch.Tensor,
    target: torch.Tensor,
    *,
    linear_bias: MaybeTensor = None,
    weight: MaybeTensor = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> torch.Tensor:
    """`torch.nn.functional.linear_cross_entropy`, without ever holding all the logits.

    `options`, which asks torch's function to work in chunks, is accepted and has no effect.
    """
    _check(input, linear_weight, target, linear_bias, reduction, ignore_index)
    autocast = AutocastState(input.device.type)
    call = _Call(
        reduction, -100 if ignore_index is None else ignore_index, label_smoothing, autocast
    )
    batched = input.dim() == 2
    input = autocast.lowered(input if batched else input[None])
    # A scalar loss's gradients are known in forward, up to a factor, which saves computing the
    # logits again. Not in float16, where they would underflow without a GradScaler's factor.
    early = torch.is_grad_enabled() and reduction != "none" and input.dtype != torch.float16
    # What is then saved is gradients, which the caller's hooks must not take for activations.
    with plain_saving() if early else contextlib.nullcontext():
        loss: torch.Tensor = _Chunked.apply(
            call,
            early,
            input,
            autocast.lowered(linear_weight),
            None if linear_bias is None else autocast.lowered(linear_bias),
            target if batched else target[None],
            weight,
        )
    return loss if batched or reduction != "none" else loss[0]


def _check(
    input: torch.Tensor,
    linear_weight: torch.Tensor,
    target: torch.Tensor,
    linear_bias: MaybeTensor,
    reduction: str,
    ignore_index: int | None,
) -> None:
    for name, tensor in (("input", input), ("linear_weight", linear_weight), ("target", target)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"linear_cross_entropy: {name} must be a tensor")

    def require(condition: bool, message: str) -> None:
        if not condition:
            raise ValueError(f"linear_cross_entropy: {message}")

    require(
        reduction in ("mean", "sum", "none"), f"reduction {reduction!r} is not mean, sum or none"
    )
    require(input.dim() in (1, 2), f"input must have 1 or 2 dimensions, but has {input.dim()}")
    require(
        linear_weight.dim() >= 2
        and linear_weight.shape[-1] == input.shape[-1]
        and (input.dim() == 2 or linear_weight.dim() == 2),
        f"linear_weight of shape {list(linear_weight.shape)} does not fit "
        f"input of shape {list(input.shape)}",
    )
    batch, outputs = input.shape[:-1], linear_weight.shape[:-1]
    require(
        linear_bias is None or linear_bias.shape == outputs,
        f"linear_bias must have shape {list(outputs)}",
    )
    expected = batch + (outputs if target.is_floating_point() else outputs[1:])
    require(
        target.shape == expected,
        f"a {target.dtype} target must have shape {list(expected)}, not {list(target.shape)}",
    )
    require(
        ignore_index is None or not target.is_floating_point(),
        "ignore_index cannot be given when target holds probabilities",
    )


@dataclass(frozen=True)
class _Call:
    reduction: str
    ignore_index: int
    label_smoothing: float
    autocast: AutocastState

    def divisor(self, target: torch.Tensor, weight: MaybeTensor) -> torch.Tensor | int:
        if self.reduction != "mean":
            return 1
        if target.is_floating_point():
            return target.shape[0] * target.shape[2:].numel()
        counted = target != self.ignore_index
        if weight is None:
            return counted.sum()
        # cross_entropy itself reports a target that is out of range.
        weights = weight[target.long().clamp(0, len(weight) - 1)]
        return weights.where(counted, 0).sum(dtype=torch.promote_types(weight.dtype, torch.float32))

    def sweep(
        self, tensors: Sequence[Any], wanted: Sequence[bool], grad: MaybeTensor
    ) -> tuple[torch.Tensor, list[MaybeTensor]]:
        """The loss, and for `grad` (1 if None) the gradients that are wanted."""
        input, linear_weight, bias, target, weight = tensors
        matrix, flat_bias = linear_weight.flatten(0, -2), None if bias is None else bias.flatten()
        wide = torch.promote_types(input.dtype, torch.float32)
        divisor = self.divisor(target, weight)
        grad = (input.new_ones((), dtype=wide) if grad is None else grad.to(wide)) / divisor
        grads = [
            tensor.new_zeros(tensor.shape, dtype=torch.promote_types(tensor.dtype, wide))
            if want
            else None
            for tensor, want in zip(tensors, wanted, strict=True)
        ]

        block = max(1, _CHUNK_ELEMENTS // _BLOCKS_A_CHUNK // max(1, len(matrix)))
        chunk, losses = block * _BLOCKS_A_CHUNK, []
        for start in range(0, max(1, len(input)), chunk):
            chunk_rows = slice(start, start + chunk)
            logits = F.linear(input[chunk_rows], matrix, flat_bias)
            for i, part in enumerate(logits.unflatten(1, linear_weight.shape[:-1]).split(block)):
                rows = slice(start + i * block, start + (i + 1) * block)
                loss, (grad_part, grad_target, grad_weight) = self._block(
                    (part, target[rows], weight),
                    (any(wanted[:3]), *wanted[3:]),
                    grad[rows] if grad.dim() else grad,
                )
                losses.append(loss)
                if grad_part is not None:
                    part.copy_(grad_part)
                if grads[3] is not None and grad_target is not None:
                    grads[3][rows] = grad_target
                if grads[4] is not None and grad_weight is not None:
                    grads[4] += grad_weight
                del part, grad_part
            _add_linear_grads(grads, chunk_rows, logits, input[chunk_rows], matrix)
            del logits

        loss = torch.cat(losses)
        if self.reduction != "none":
            loss = (loss.sum(dtype=torch.promote_types(loss.dtype, wide)) / divisor).to(loss.dtype)
        return loss, grads

    def _block(
        self, tensors: Sequence[Any], wanted: Sequence[bool], grad: torch.Tensor
    ) -> tuple[torch.Tensor, list[MaybeTensor]]:
        """Each row's loss, and the gradients of logits, target and weight."""
        leaves: list[Any] = [
            t if t is None else t.detach().requires_grad_(w)
            for t, w in zip(tensors, wanted, strict=True)
        ]
        # This short-lived graph is no business of the caller's hooks, such as checkpoint's.
        with torch.enable_grad(), plain_saving(), self.autocast.restored():
            loss = F.cross_entropy(
                leaves[0],
                leaves[1],
                leaves[2],
                ignore_index=self.ignore_index,
                reduction="none",
                label_smoothing=self.label_smoothing,
            )
        sources = [leaf for leaf, want in zip(leaves, wanted, strict=True) if want]
        found = iter(
            torch.autograd.grad(loss, sources, grad.to(loss.dtype).expand_as(loss))
            if sources
            else ()
        )
        return loss.detach(), [next(found) if want else None for want in wanted]


def _add_linear_grads(
    grads: list[MaybeTensor],
    rows: slice,
    grad: torch.Tensor,
    input: torch.Tensor,
    matrix: torch.Tensor,
) -> None:
    grad_input, grad_matrix, grad_bias = grads[:3]
    if grad_input is not None:
        grad_input[rows] = grad @ matrix
    if grad_matrix is not None and grad_matrix.dtype == grad.dtype:
        grad_matrix.view(matrix.shape).addmm_(grad.T, input)
    elif grad_matrix is not None:
        grad_matrix.view(matrix.shape).add_(grad.T @ input)
    if grad_bias is not None:
        grad_bias.view(-1).add_(grad.sum(0))


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, early: bool, *tensors: Any) -> torch.Tensor:
        ctx.call, ctx.early = call, early
        wanted = [ctx.early and needed for needed in ctx.needs_input_grad[2:]]
        with no_autocast(tensors[0]):
            loss, grads = call.sweep(tensors, wanted, None)
        ctx.save_for_backward(*(grads if ctx.early else tensors))
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[MaybeTensor, ...]:
        saved = ctx.saved_tensors
        if ctx.early:
            return None, None, *(None if unit is None else unit * grad for unit in saved)
        with no_autocast(saved[0]):
            return None, None, *ctx.call.sweep(saved, ctx.needs_input_grad[2:], grad)[1]
