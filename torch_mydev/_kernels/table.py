"""Which decompositions there are beside torch's, and which of torch's are not used.

One of ours takes the op's arguments, and may return NotImplemented. It writes only at its end.
"""

import fnmatch
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_mydev._kernels.schemas import Op

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])

OURS: dict[Op, Callable[..., Any]] = {}
# Names, without an overload or a last underscore.
_UNFIT = (
    # These take values that the CPU refuses, such as a probability of 2 or an index of -1.
    *("binary_cross_entropy", "max_unpool?d", "multi*margin_loss*"),
    # These choose other pixels than the CPU, and its gradient, or round in another way.
    "*upsample*",
    # These let a NaN through where its weight is 0.
    *("grid_sampler*", "addmm", "addmv", "baddbmm", "addr"),
    "max_pool?d_with_indices",  # In a window of -inf, it points into the padding.
    *("cumprod", "cumsum"),  # Their memory grows with the square of the length.
    "narrow_copy",  # The CPU's kernel takes every `out` for a contiguous one.
)


def is_unfit(op: Op) -> bool:
    """Whether torch's decomposition differs from the CPU's kernel."""
    name = op.overloadpacket.__name__.removesuffix("_")
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _UNFIT)


def decomposes(*ops: Op) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OURS.update(dict.fromkeys(ops, function))
        return function

    return register
