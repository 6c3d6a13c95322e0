"""What `save_policy` can do with a saved tensor."""

import itertools
import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_mydev._toolkit.reading import can_be_read
from torch_mydev.autograd._outliers import Outliers, from_bytes, to_bytes

_LEAST_PIECE, _MOST_PIECES = 1 << 17, 16


@dataclass
class Packed:
    unpack: Callable[[], torch.Tensor]
    nbytes: int  # What it still holds on the tensor's device.


class Policy:
    # The built-in ones leave parameters alone, and pack a tensor that is saved twice once.
    _is_built_in = True
    _is_lossy = True
    _rounds = False

    @property
    def _swamps_small_values(self) -> bool:
        """Whether its error is a fixed amount, and not a share of each value."""
        return False

    def _pack(self, tensor: torch.Tensor) -> Packed | None:
        """None keeps the tensor as it is. The result must not refer to the tensor.

        A built-in policy is given the elements in one dimension, in the order of their addresses.
        """
        raise NotImplementedError

    @staticmethod
    def _in_pieces(
        tensor: torch.Tensor, pack: Callable[[torch.Tensor], Packed | None]
    ) -> Packed | None:
        """A piece at a time, so that packing and unpacking need only small temporaries."""
        step = max(_LEAST_PIECE, len(tensor) // _MOST_PIECES // _LEAST_PIECE * _LEAST_PIECE)
        if len(tensor) < 2 * step:
            return pack(tensor)
        places = list(itertools.pairwise([*range(0, len(tensor) - step + 1, step), len(tensor)]))
        pieces, like = [], tensor.new_empty(0)
        for start, stop in places:
            if (piece := pack(tensor[start:stop])) is None:
                return None
            pieces.append(piece)

        def unpack() -> torch.Tensor:
            whole = like.new_empty(places[-1][1])
            for (start, stop), piece in zip(places, pieces, strict=True):
                whole[start:stop] = piece.unpack()
            return whole

        return Packed(unpack, sum(piece.nbytes for piece in pieces))


def _around_outliers(
    tensor: torch.Tensor, pack: Callable[[torch.Tensor, float], Packed]
) -> Packed | None:
    """`pack` is given finite values, and their largest magnitude."""
    if not can_be_read(tensor):
        return None
    outliers = Outliers(tensor)
    rest, put_back = pack(outliers.rest, outliers.largest), outliers.put_back
    nbytes = rest.nbytes + outliers.nbytes
    return Packed(lambda: put_back(rest.unpack()), nbytes) if nbytes < tensor.nbytes else None


@dataclass(frozen=True)
class Cast(Policy):
    """Keeps floating-point tensors in a narrower dtype, scaled into its range if that is less."""

    dtype: torch.dtype

    _rounds = True

    def __post_init__(self) -> None:
        is_float = isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point
        if not is_float or not self.dtype.is_signed:
            raise TypeError(
                f"Cast: dtype must be a signed floating-point torch.dtype, not {self.dtype!r}"
            )

    def _pack(self, tensor: torch.Tensor) -> Packed | None:
        if not tensor.is_floating_point() or tensor.itemsize <= self.dtype.itemsize:
            return None
        return self._in_pieces(tensor, self._cast)

    def _cast(self, tensor: torch.Tensor) -> Packed | None:
        limits, dtype = torch.finfo(self.dtype), tensor.dtype
        if (dtype, self.dtype) != (torch.float32, torch.bfloat16):
            return _around_outliers(tensor, self._scaled)
        # The ranges are the same, but the largest numbers would round up to infinity.
        narrow = tensor.to(self.dtype)
        narrow = narrow.where(tensor.isinf(), narrow.clamp(-limits.max, limits.max))
        return Packed(lambda: narrow.to(dtype), narrow.nbytes)

    def _scaled(self, tensor: torch.Tensor, largest: float) -> Packed:
        limits, dtype = torch.finfo(self.dtype), tensor.dtype
        wide = torch.promote_types(dtype, torch.float32)
        # A power of two, which changes no digits.
        exponent = math.frexp(limits.max)[1] - math.frexp(largest)[1] - 1
        scale = 2.0 ** min(exponent, math.frexp(torch.finfo(wide).max)[1] - 2)
        # No value becomes zero, so that masks survive and backward can divide by it.
        smallest = limits.tiny * limits.eps
        magnitudes = tensor.abs().to(wide).mul_(scale).clamp_min_(smallest)
        narrow = magnitudes.mul_(tensor.sign()).to(self.dtype)
        return Packed(lambda: narrow.to(wide).div_(scale).to(dtype), narrow.nbytes)


_GROUP = 256


@dataclass(frozen=True)
class Quantize(Policy):
    """Keeps floating-point tensors in 2, 4 or 8 bits a value, evenly spaced within each 256.

    Zero stays exact, and no other value becomes zero, so the masks of ReLU and dropout survive.
    Infinities, NaNs and the huge values that fill attention masks come back as they were.
    """

    bits: int = 8

    _rounds = True

    def __post_init__(self) -> None:
        if self.bits not in (2, 4, 8) or not isinstance(self.bits, int):
            raise ValueError(f"Quantize: bits must be 2, 4 or 8, not {self.bits!r}")

    @property
    def _swamps_small_values(self) -> bool:
        return True

    def _pack(self, tensor: torch.Tensor) -> Packed | None:
        if not tensor.is_floating_point() or tensor.itemsize == 1 or len(tensor) < _GROUP:
            return None
        return self._in_pieces(tensor, lambda piece: _around_outliers(piece, self._quantized))

    def _quantized(self, tensor: torch.Tensor, largest: float) -> Packed:
        dtype, count = tensor.dtype, len(tensor)
        values = tensor.to(torch.promote_types(dtype, torch.float32))
        values = torch.nn.functional.pad(values, (0, -count % _GROUP)).view(-1, _GROUP)
        low, high = values.aminmax(dim=1, keepdim=True)
        low, high, top = low.clamp_max(0), high.clamp_min(0), 2**self.bits - 1
        # One level is spare, so that the grid can shift to put a level on 0.
        step = ((high - low) / (top - 1)).clamp_min(torch.finfo(values.dtype).tiny)
        zero = (-low / step).ceil()
        levels = (values / step).round_()
        levels = torch.where(levels == 0, values.sign(), levels).add_(zero).clamp_(0, top).byte()
        codes = to_bytes(levels.view(-1), self.bits)

        def unpack() -> torch.Tensor:
            restored = from_bytes(codes, self.bits).view(-1, _GROUP).sub(zero).mul_(step)
            return restored.view(-1)[:count].to(dtype)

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

    @property
    def _swamps_small_values(self) -> bool:
        return self.threshold > 0

    def _pack(self, tensor: torch.Tensor) -> Packed | None:
        if not tensor.is_floating_point() or tensor.itemsize == 1 or not can_be_read(tensor):
            return None
        count = len(tensor)
        kept = (
            (tensor <= self.threshold).logical_and_(tensor >= -self.threshold).logical_not_()
        )  # NaN too.
        index_dtype = torch.int32 if count < 2**31 else torch.int64
        if int(kept.count_nonzero()) * (tensor.itemsize + index_dtype.itemsize) >= tensor.nbytes:
            return None
        indices = kept.nonzero().squeeze(1).to(index_dtype)
        values = tensor[indices]

        def unpack() -> torch.Tensor:
            return values.new_zeros(count).index_put_((indices,), values)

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
