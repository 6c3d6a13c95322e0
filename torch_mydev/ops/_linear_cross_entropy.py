"""A linear layer and its cross-entropy, a few logits at a time."""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from torch_mydev._toolkit.autocast import AutocastState
from torch_mydev.ops._library import is_transformed
from torch_mydev.ops._linear_cross_entropy_op import formula, loss_op, reduced

MaybeTensor = torch.Tensor | None
_CHUNK_ELEMENTS = 1 << 22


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

    Of `options`, a `torch.nn.LinearCrossEntropyOptions`, only `batch_chunk_size` has an effect.
    """
    _check(input, linear_weight, target, linear_bias, weight, reduction, ignore_index)
    autocast = AutocastState(input.device.type)
    lowered = autocast.dtype if autocast.enabled and input.dtype != torch.float64 else None
    dtypes = {t.dtype for t in (input, linear_weight, linear_bias) if t is not None}
    if not all(d.is_floating_point for d in dtypes) or (
        len(dtypes) > 1 and (not lowered or torch.float64 in dtypes)
    ):
        raise RuntimeError(
            f"linear_cross_entropy: the layer needs one floating-point dtype, but has {dtypes}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"linear_cross_entropy: label_smoothing is {label_smoothing}, and not from 0 to 1"
        )
    batched = input.dim() == 2
    if target.dtype == torch.uint8:
        target = target.long()  # As a byte, class 156 equals an ignore_index of -100.
    input, target = (input, target) if batched else (input[None], target[None])
    ignored = -100 if ignore_index is None else ignore_index
    chunk = getattr(options, "batch_chunk_size", None) or 0
    rest = weight, reduction, ignored, label_smoothing, lowered, chunk
    function = loss_op if linear_weight.dim() == 2 else _with_more_dimensions
    if not chunk and linear_weight.shape[:-1].numel() <= input.shape[1]:
        function = formula  # Its logits are no larger than the input.
    loss: torch.Tensor = function(input, linear_weight, linear_bias, target, *rest)
    return loss if batched or reduction != "none" else loss[0]


def _with_more_dimensions(*arguments: Any) -> torch.Tensor:
    """Each place has a layer of its own, so backward computes chunks of rows again."""
    input, linear_weight, bias, target, weight, _, *options = arguments
    rows = options[-1] or max(1, _CHUNK_ELEMENTS // max(1, linear_weight.shape[:-1].numel()))
    if len(input) <= rows or is_transformed(*arguments):
        return formula(*arguments)
    losses = [
        checkpoint(
            formula, x, linear_weight, bias, y, weight, "none", *options, use_reentrant=False
        )
        for x, y in zip(input.split(rows), target.split(rows), strict=True)
    ]
    return reduced(torch.cat(losses), *arguments)


def _check(
    input: torch.Tensor,
    linear_weight: torch.Tensor,
    target: torch.Tensor,
    linear_bias: MaybeTensor,
    weight: MaybeTensor,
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
    is_soft = target.is_floating_point()
    require(
        is_soft or target.dtype in (torch.int64, torch.uint8),
        f"target must hold int64 classes or probabilities, not {target.dtype}",
    )
    require(weight is None or weight.shape == outputs[:1], f"weight must have shape {[outputs[0]]}")
    require(
        is_soft or weight is None or not (weight.requires_grad and torch.is_grad_enabled()),
        "weight has a gradient only when target holds probabilities",
    )
