"""Which decompositions there are beside torch's, and which of torch's are not used.

One of ours takes the op's arguments, and may return NotImplemented. It writes only at its end.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_mydev._kernels.schemas import Op

aten = torch.ops.aten
_Function = TypeVar("_Function", bound=Callable[..., Any])

OURS: dict[Op, Callable[..., Any]] = {}
UNFIT = {
    # These write to arguments that their schemas call inputs.
    *(aten.native_batch_norm, aten._native_batch_norm_legit, aten._batch_norm_with_update),
    aten.multilabel_margin_loss_forward,  # It gives one sample's loss a dimension.
    aten.narrow_copy,  # The CPU's kernel takes every `out` for a contiguous one.
}


def decomposes(*ops: Op) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        OURS.update(dict.fromkeys(ops, function))
        return function

    return register
