"""The results of tanh and sigmoid, whose slopes near their limits lie in the last digits."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from torch_mydev.autograd._policies import Cast, Packed, Policy, Quantize

_Function = Callable[[Tensor], Tensor]

# Each with its inverse. Past these bounds, float32 holds only the limit.
_CURVES: dict[str, tuple[_Function, _Function]] = {
    "TanhBackward0": (torch.tanh, lambda y: y.atanh().clamp_(-12, 12)),
    "SigmoidBackward0": (torch.sigmoid, lambda y: y.logit().clamp_(-110, 20)),
}


def with_care(policy: Policy, tensor: Tensor) -> Policy:
    """The policy for that tensor, whichever op saves it."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    is_curve = node is not None and node.name() in _CURVES and tensor.is_floating_point()
    return (
        _Preimage(policy, node.name())
        if node and is_curve and isinstance(policy, Cast | Quantize)
        else policy
    )


@dataclasses.dataclass(frozen=True)
class _Preimage(Policy):
    """Packs the function's argument in place of its result."""

    policy: Policy
    curve: str

    def _pack(self, tensor: Tensor) -> Packed | None:
        return self._in_pieces(tensor, self._pack_piece)

    def _pack_piece(self, piece: Tensor) -> Packed | None:
        (function, inverse), dtype = _CURVES[self.curve], piece.dtype
        packed = self.policy._pack(inverse(piece.to(torch.promote_types(dtype, torch.float32))))
        if packed is None or packed.nbytes >= piece.nbytes:
            return None
        return Packed(lambda: function(packed.unpack()).to(dtype), packed.nbytes)
