"""What CUDA's ops allocate and the device's do not, and the reverse. See Note [A card's memory]."""

import functools
import os
import re
from typing import Any

import torch
from torch._ops import OpOverload

from torch_mydev import _C
from torch_mydev._backend.gpus import Gpu
from torch_mydev._tools.as_cuda.dtypes import HALVES
from torch_mydev._tools.as_cuda.rules.intercept import (
    COMPOSITE_KEYS,
    Rule,
    intercept,
    kernels_of,
    library,
    run_on_host,
)
from torch_mydev._tools.as_cuda.rules.more_dtypes import widened

aten = torch.ops.aten


def install(gpu: Gpu) -> None:
    products = kernels_of("mm bmm addmm addbmm baddbmm addmv dot vdot _addmm_activation")
    _C.take_workspaces([op.name() for op in products], workspace_size(gpu))
    _unfuse_cross_entropy()
    for softmax, kernel in ((aten.softmax, aten._softmax), (aten.log_softmax, aten._log_softmax)):
        for key in COMPOSITE_KEYS:
            intercept(
                softmax.int, functools.partial(_softmax, kernel), dtypes=[torch.half], key=key
            )
        run_on_host(kernel.default, _softmax_kernel, [torch.half])
    for backward in (aten._softmax_backward_data, aten._log_softmax_backward_data):
        run_on_host(backward.default, _softmax_backward, [torch.half])


@functools.cache
def workspace_size(gpu: Gpu) -> int:
    """From parseChosenWorkspaceSize() in aten/src/ATen/cuda/CublasHandlePool.cpp."""
    default = ":4096:8" if gpu.capability[0] >= 9 else ":4096:2:16:8"
    pattern = re.compile(r":([0-9]+):([0-9]+)")
    pairs = pattern.findall(os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")) or pattern.findall(
        default
    )
    return sum(int(kib) * int(count) << 10 for kib, count in pairs)


def _unfuse_cross_entropy() -> None:
    """CUDA keeps the log-softmax, and makes a whole gradient for it too."""
    loss = aten.cross_entropy_loss.default
    library.impl(loss, torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for key in COMPOSITE_KEYS:
        intercept(loss, lambda proceed, *args: loss.decompose(*args), key=key)
    # CUDA sums the rows' losses in float32.
    for op in kernels_of("nll_loss_forward nll_loss2d_forward"):
        run_on_host(op, widened, HALVES)


def _softmax(kernel: Any, proceed: Rule, self: torch.Tensor, dim: int, dtype: Any = None) -> Any:
    """CUDA's kernel converts float16 as it reads (aten/src/ATen/native/SoftMax.cpp)."""
    converts = self.dtype == torch.half and dtype == torch.float
    return kernel(self, dim, True) if converts else proceed(self, dim, dtype)


def _softmax_kernel(op: OpOverload, self: torch.Tensor, dim: int, to_float: bool) -> Any:
    return op(self.float() if to_float else self, dim, False)


def _softmax_backward(op: OpOverload, grad: Any, output: Any, dim: int, dtype: Any) -> Any:
    return op(grad.float(), output.float(), dim, torch.float).to(dtype)
