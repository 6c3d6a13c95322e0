"""Care for what attention saves.

In some pretrained models, the keys share an offset that is far larger than their differences. It
drops out of the gradient only because the slopes of each row of scores sum to exactly 0.
"""

import dataclasses

import torch
from torch import Tensor

from torch_mydev._toolkit.reading import can_be_read
from torch_mydev.autograd._delicate import running_node
from torch_mydev.autograd._holdings import Unpack, is_plain
from torch_mydev.autograd._layout import Layout
from torch_mydev.autograd._policies import Packed, Policy

_HEAD_SIZES = range(16, 257)
_MOST_OFFSET = 8  # As a multiple of the keys' spread.


def has_an_offset(keys: Tensor) -> bool:
    """In any head. True if that can't be told."""
    if not is_plain(keys) or not can_be_read(keys):
        return True
    variance, mean = torch.var_mean(keys.detach(), -2, correction=0)
    return not (mean.float().square().sum(-1) <= _MOST_OFFSET**2 * variance.float().sum(-1)).all()


def summing_to_one(unpack: Unpack, tensor: Tensor) -> Unpack:
    """For a softmax's own save of its result, whose rounding would upset that sum."""
    node = running_node(tensor)
    if node is None or node.name() not in ("SoftmaxBackward0", "SafeSoftmaxBackward0"):
        return unpack
    if not is_plain(tensor) or tensor.itemsize <= 2:
        return unpack
    dim, least = (node._saved_dim + 2**63) % 2**64 - 2**63, torch.finfo(tensor.dtype).tiny

    def normalized() -> Tensor:
        rounded = unpack()
        return rounded / rounded.sum(dim, keepdim=True).clamp_min(least)

    return normalized


def centred(policy: Policy, factor: Tensor) -> Policy:
    """For a batch of matrices that may be keys."""
    is_narrow = is_plain(factor) and factor.dim() == 3 and min(factor.shape[1:]) in _HEAD_SIZES
    is_wide = is_narrow and factor.is_floating_point() and factor.itemsize > 2
    return _Centred(policy, Layout(factor)) if is_wide else policy


@dataclasses.dataclass(frozen=True)
class _Centred(Policy):
    """Keeps the means of the rows and columns apart, unless the matrices may be probabilities."""

    policy: Policy
    layout: Layout

    _rounds = True

    def _pack(self, tensor: Tensor) -> Packed | None:
        order = self.layout.order
        rest = tensor.view([self.layout.shape[dim] for dim in order])
        least, most = tensor.aminmax()
        may_be_keys, means = (least < 0) | (least > most / 16), []
        for dim in (order.index(1), order.index(2)):
            means.append(rest.mean(dim, keepdim=True).nan_to_num_(0, 0, 0).mul_(may_be_keys))
            rest = rest.sub_(means[-1]) if means[1:] else rest - means[-1]
        shape, packed = rest.shape, self.policy._pack(rest.view(-1))
        if packed is None:
            return None

        def unpack() -> Tensor:
            return packed.unpack().view(shape).add_(means[1]).add_(means[0]).view(-1)

        return Packed(unpack, packed.nbytes + sum(mean.nbytes for mean in means))
