"""The derivatives of cdist_softmax's op: the first by tiles, and all others by a formula."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_mydev.ops._cdist_softmax_ops import Call, backward_op, forward_op
from torch_mydev.ops._distances import differentiable_distances
from torch_mydev.ops._library import (
    below_autograd,
    differentiate,
    formula_gradients,
    is_differentiated,
)

_WHOLE = slice(None), slice(None)


def _formula(*arguments: Any, indices: Tensor | None = None) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    scores = differentiable_distances(call.a, call.b, call.p, call.squared) * call.factor(_WHOLE)
    added, hidden = call.terms(_WHOLE)
    scores = scores if added is None else scores + added.to(scores.dtype)
    scores = scores if hidden is None else scores.masked_fill(hidden, -math.inf)
    indices = scores.topk(call.k).indices if indices is None else indices
    is_empty = (scores == -math.inf).all(2, keepdim=True) & call.is_masked
    scores = scores.masked_fill(is_empty, 0)
    if call.form == "logsumexp":
        values = scores.logsumexp(2, keepdim=True).masked_fill(is_empty, -math.inf)
    else:
        values = scores.softmax(2).masked_fill(is_empty, 0)
    values = values @ call.v if call.form == "softmax_matmul" else values
    return (values.gather(2, indices) if call.form == "softmax_topk" else values).to(
        call.dtype
    ), indices


def _values(indices: Tensor, *arguments: Any) -> Tensor:
    return _formula(*arguments, indices=indices)[0]


class _CdistSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        values, indices = below_autograd(forward_op, *arguments)
        ctx.options = arguments[6:]
        ctx.save_for_backward(*arguments[:6], indices)
        return values, indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (*tensors, indices), wanted = ctx.saved_tensors, ctx.needs_input_grad
        arguments = *tensors, *ctx.options
        if is_differentiated(grad):
            return formula_gradients(functools.partial(_values, indices), arguments, wanted, grad)
        grads = backward_op(*arguments, indices, grad, list(wanted[:5]))
        return tuple(grads[i] if want else None for i, want in enumerate(wanted))


def register() -> None:
    differentiate(forward_op, _CdistSoftmax.apply, _formula)
