"""softmax(scale * cdist(a, b, p)) and its kin, with no N x M matrix saved."""

import math
import numbers
from typing import Any, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from torch_mydev.ops import _cdist_softmax_autograd
from torch_mydev.ops._cdist_softmax_ops import forward_op

_cdist_softmax_autograd.register()

Scale = float | Tensor


class Options(TypedDict, total=False):
    mask: Tensor | None  # True where a pair counts, or numbers to add to the scores.
    is_causal: bool  # Row i has only the columns up to i.
    exclude_self: bool  # Row i lacks column i.
    squared: bool  # The distances are squared.


def cdist_softmax(
    a: Tensor, b: Tensor, p: float = 2.0, scale: Scale = 1.0, **options: Unpack[Options]
) -> Tensor:
    """`softmax(scale * cdist(a, b, p), -1)`, for `a` of [..., N, D] and `b` of [..., M, D]."""
    return _run("softmax", {"a": a, "b": b}, p, scale, 0, **options)[0]


def cdist_softmax_matmul(
    a: Tensor, b: Tensor, v: Tensor, p: float = 2.0, scale: Scale = 1.0, **options: Unpack[Options]
) -> Tensor:
    """`cdist_softmax(a, b, p, scale) @ v`, for `v` of [..., M, E]."""
    return _run("softmax_matmul", {"a": a, "b": b, "v": v}, p, scale, 0, **options)[0]


def cdist_softmax_topk(
    a: Tensor, b: Tensor, k: int, p: float = 2.0, scale: Scale = 1.0, **options: Unpack[Options]
) -> tuple[Tensor, Tensor]:
    """`cdist_softmax(a, b, p, scale).topk(k)`: each row's k largest values, and their columns."""
    return _run("softmax_topk", {"a": a, "b": b}, p, scale, k, **options)


def cdist_logsumexp(
    a: Tensor, b: Tensor, p: float = 2.0, scale: Scale = 1.0, **options: Unpack[Options]
) -> Tensor:
    """`logsumexp(scale * cdist(a, b, p), -1)`, of shape [..., N]."""
    return _run("logsumexp", {"a": a, "b": b}, p, scale, 0, **options)[0][..., 0]


def _run(
    form: str,
    points: dict[str, Tensor],
    p: float,
    scale: Scale,
    k: int,
    mask: Tensor | None = None,
    is_causal: bool = False,
    exclude_self: bool = False,
    squared: bool = False,
) -> tuple[Tensor, Tensor]:
    op = f"cdist_{form}"
    dtype = _check_points(op, points, p, k)
    a, *bank = (t.to(torch.promote_types(dtype, torch.float32)) for t in points.values())
    rows, columns = a.shape[-2], bank[0].shape[-2]
    extras = _check_extras(op, a, (rows, columns), scale, mask)
    try:
        batch = torch.broadcast_shapes(*(t.shape[:-2] for t in (a, *bank, *extras.values())))
    except RuntimeError:
        shapes = ", ".join(f"{name} {list(t.shape)}" for name, t in (points | extras).items())
        raise ValueError(f"{op}: the batch dimensions do not broadcast: {shapes}") from None

    folding = _Folding(batch, bank, rows)
    scales = masks = mask_rows = None
    if isinstance(scale, Tensor):
        scales, scale = folding.of_rows(torch.atleast_2d(scale).to(a)), 1.0
    if mask is not None:
        mask = _unexpanded(torch.atleast_2d(mask))
        masks = mask.reshape(mask.shape[:-1].numel(), mask.shape[-1])
        places = torch.arange(masks.shape[0], device=a.device).view(*mask.shape[:-1], 1)
        mask_rows = folding.of_rows(places)[..., 0]
    b, *v = map(folding.of_bank, bank)
    values, indices = forward_op(
        *(folding.of_rows(a), b, v[0] if v else None, scales, masks, mask_rows),
        *(form, float(p), float(scale), bool(squared), bool(is_causal), bool(exclude_self)),
        *(rows, int(k), dtype),
    )
    return folding.undone(values), folding.undone(indices)


class _Folding:
    """To [batches, rows, columns]. Batches that share a bank become more rows against one copy."""

    def __init__(self, batch: torch.Size, bank: list[Tensor], rows: int) -> None:
        self.batch, self.rows = batch, rows
        own = torch.broadcast_shapes((1,) * len(batch), *(t.shape[:-2] for t in bank))
        self.own, self.count = own, math.prod(own)
        self.order = sorted(range(len(batch)), key=lambda dim: bool(own[dim] == 1))
        self.sharing = math.prod([size for size, one in zip(batch, own, strict=True) if one == 1])

    def of_bank(self, tensor: Tensor) -> Tensor:
        return tensor.expand(*self.own, -1, -1).reshape(self.count, *tensor.shape[-2:])

    def of_rows(self, tensor: Tensor) -> Tensor:
        whole = tensor.expand(*self.batch, self.rows, -1).permute(*self.order, -2, -1)
        return whole.reshape(self.count, self.sharing * self.rows, tensor.shape[-1])

    def undone(self, tensor: Tensor) -> Tensor:
        whole = tensor.view(*(self.batch[dim] for dim in self.order), self.rows, tensor.shape[-1])
        return whole.permute(*map(self.order.index, range(len(self.order))), -2, -1)


def _unexpanded(mask: Tensor) -> Tensor:
    """Without the copies that flattening it would make. A gradient needs each element."""
    steps = (slice(None if stride or mask.requires_grad else 1) for stride in mask.stride())
    return mask[tuple(steps)]


def _check_points(op: str, tensors: dict[str, Tensor], p: float, k: int) -> torch.dtype:
    """Gives the result's dtype."""
    if not isinstance(p, numbers.Real):
        raise TypeError(f"{op}: p must be a number, not {type(p).__name__}")
    if not p >= 0:
        raise ValueError(f"{op}: p must be 0 or more, not {p}")
    a, b = tensors["a"], tensors["b"]
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            raise TypeError(f"{op}: {name} must be a floating-point tensor")
        if tensor.dim() < 2:
            raise ValueError(f"{op}: {name} needs 2 or more dimensions, but has {tensor.dim()}")
        _check_device(op, a, name, tensor)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"{op}: a has {a.shape[-1]} features, but b has {b.shape[-1]}")
    if "v" in tensors and tensors["v"].shape[-2] != b.shape[-2]:
        raise ValueError(f"{op}: v has {tensors['v'].shape[-2]} rows, but b has {b.shape[-2]}")
    if not isinstance(k, numbers.Integral) or not 0 <= k <= b.shape[-2]:
        raise ValueError(f"{op}: k must be an integer from 0 to {b.shape[-2]}, not {k!r}")

    # Autocast runs cdist and softmax in float32.
    autocast = torch.is_autocast_enabled(a.device.type)
    wide = {name: torch.promote_types(t.dtype, torch.float32) for name, t in tensors.items()}
    dtypes = wide if autocast else {name: tensor.dtype for name, tensor in tensors.items()}
    if len(set(dtypes.values())) > 1:
        raise TypeError(f"{op}: the tensors must have one dtype, but have {dtypes}")
    return dtypes["a"]


def _check_extras(
    op: str, a: Tensor, shape: tuple[int, int], scale: Any, mask: Any
) -> dict[str, Tensor]:
    """Gives those of the two that are tensors."""
    if not isinstance(scale, numbers.Real | Tensor):
        raise TypeError(f"{op}: scale must be a number or a tensor, not {type(scale).__name__}")
    if not isinstance(scale, Tensor) and not -math.inf < scale < math.inf:  # type: ignore[operator]
        raise ValueError(f"{op}: scale must be finite, not {scale}")
    if mask is not None and not (
        isinstance(mask, Tensor) and (mask.is_floating_point() or mask.dtype == torch.bool)
    ):
        raise TypeError(f"{op}: mask must be a boolean or floating-point tensor")
    extras = {}
    for name, tensor, (rows, columns) in (("scale", scale, (shape[0], 1)), ("mask", mask, shape)):
        if not isinstance(tensor, Tensor):
            continue
        if name == "mask" or tensor.dim():
            _check_device(op, a, name, tensor)
        height, width = (1, 1, *tensor.shape)[-2:]
        if (height != 1 and height != rows) or (width != 1 and width != columns):
            raise ValueError(
                f"{op}: {name} of shape {list(tensor.shape)} does not broadcast to "
                f"[..., {rows}, {columns}]"
            )
        extras[name] = tensor
    return extras


def _check_device(op: str, a: Tensor, name: str, tensor: Tensor) -> None:
    if tensor.device != a.device:
        raise RuntimeError(
            f"{op}: Expected all tensors to be on the same device, but a is on {a.device} "
            f"and {name} on {tensor.device}"
        )
