"""What `save_policy` can do with a saved tensor."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves


@dataclass
class Packed:
    unpack: Callable[[], torch.Tensor]
    nbytes: int  # What it still holds on the tensor's device.


class Policy:
    # The built-in ones leave parameters alone, and pack a tensor that is saved twice once.
    _is_built_in = True
    _is_lossy = True

    def _pack(self, tensor: torch.Tensor) -> Packed | None:
        """None keeps the tensor as it is. The result must not refer to the tensor."""
        raise NotImplementedError


@dataclass(frozen=True)
class Cast(Policy):
    """Keeps floating-point tensors in a narrower dtype."""

    dtype: torch.dtype

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype) or not self.dtype.is_floating_point:
            raise TypeError(f"Cast: dtype must be a floating-point torch.dtype, not {self.dtype!r}")

    def _pack(self, tensor: torch.Tensor) -> Packed | None:
        if not tensor.is_floating_point() or tensor.itemsize <= self.dtype.itemsize:
            return None
        narrow, dtype = tensor.to(self.dtype), tensor.dtype
        return Packed(lambda: narrow.to(dtype), narrow.nbytes)


@dataclass(frozen=True)
class Quantize(Policy):
    """Keeps floating-point tensors in 2, 4 or 8 bits a value, evenly spaced within each 256.

    Zero stays exact, and no other value becomes zero, so the masks of ReLU and dropout survive. An
    infinity or NaN makes all of its 256 values NaN.
    """

    bits: int = 8

    def __post_init__(self) -> None:
        if self.bits not in (2, 4, 8) or not isinstance(self.bits, int):
            raise ValueError(f"Quantize: bits must be 2, 4 or 8, not {self.bits!r}")

    def _pack(self, tensor: torch.Tensor) -> Packed | None:
        group, shape, dtype, count = 256, tensor.shape, tensor.dtype, tensor.numel()
        if not tensor.is_floating_point() or count < group:
            return None
        values = tensor.flatten().to(torch.promote_types(dtype, torch.float32))
        values = torch.nn.functional.pad(values, (0, -count % group)).view(-1, group)
        low, high = values.aminmax(dim=1, keepdim=True)
        low, high, top = low.clamp_max(0), high.clamp_min(0), 2**self.bits - 1
        # One level is spare, so that the grid can shift to put a level on 0.
        step = ((high - low) / (top - 1)).clamp_min(torch.finfo(values.dtype).tiny)
        zero = (-low / step).ceil()
        levels = (values / step).round_()
        levels = torch.where(levels == 0, values.sign(), levels).add_(zero).clamp_(0, top).byte()

        shifts = torch.arange(0, 8, self.bits, dtype=torch.uint8, device=tensor.device)
        codes = (
            (levels.view(-1, len(shifts)) << shifts).sum(1, dtype=torch.uint8)
            if self.bits < 8
            else levels
        )

        def unpack() -> torch.Tensor:
            levels = (codes[:, None] >> shifts & top).view(-1, group) if self.bits < 8 else codes
            restored: torch.Tensor = (levels - zero).mul_(step)
            return restored.view(-1)[:count].view(shape).to(dtype)

        return Packed(unpack, codes.nbytes + step.nbytes + zero.nbytes)


@dataclass(frozen=True)
class Sparsify(Policy):
    """Keeps only the values whose magnitude is above `threshold`, where that takes less memory."""

    threshold: float

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, numbers.Real) or not self.threshold >= 0:
            raise ValueError(
                f"Sparsify: threshold must be a number of 0 or more, not {self.threshold!r}"
            )

    def _pack(self, tensor: torch.Tensor) -> Packed | None:
        if not tensor.is_floating_point():
            return None
        shape, flat = tensor.shape, tensor.flatten()
        kept = ~(flat.abs() <= self.threshold)  # NaN is kept.
        index_dtype = torch.int32 if len(flat) < 2**31 else torch.int64
        if int(kept.sum()) * (tensor.itemsize + index_dtype.itemsize) >= tensor.nbytes:
            return None
        indices = kept.nonzero().squeeze(1).to(index_dtype)
        values = flat[indices]

        def unpack() -> torch.Tensor:
            return values.new_zeros(shape.numel()).index_put_((indices,), values).view(shape)

        return Packed(unpack, indices.nbytes + values.nbytes)


@dataclass(frozen=True)
class Hooks(Policy):
    """Your own pair, as for `saved_tensors_hooks`. It sees every save, those of parameters too."""

    pack: Callable[[torch.Tensor], Any]
    unpack: Callable[[Any], torch.Tensor]

    _is_built_in = False

    def __post_init__(self) -> None:
        for name, function in (("pack", self.pack), ("unpack", self.unpack)):
            if not callable(function):
                raise TypeError(f"Hooks: {name} must be a function, not {type(function).__name__}")

    def _pack(self, tensor: torch.Tensor) -> Packed:
        packed = self.pack(tensor)
        held = [
            t
            for t in tree_leaves(packed)
            if isinstance(t, torch.Tensor) and t.device == tensor.device
        ]
        return Packed(lambda: self.unpack(packed), sum(t.numel() * t.itemsize for t in held))
