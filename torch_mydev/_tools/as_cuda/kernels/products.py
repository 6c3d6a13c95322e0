"""Matrix products whose CUDA kernels take other arguments than the CPU's."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_mydev._tools.as_cuda import card
from torch_mydev._tools.as_cuda.kernels.host import implement, is_at_least, require, with_out
from torch_mydev._tools.as_cuda.rules.intercept import intercept, on_host, overloads


def install() -> None:
    for name in ("mm", "bmm", "addmm", "baddbmm"):
        kernel = functools.partial(_with_out_dtype, name)
        implement(f"{name}.dtype", kernel)
        implement(f"{name}.dtype_out", with_out(kernel))
    for op in overloads("_int_mm"):
        intercept(op, _int_mm)
    for op in overloads("_grouped_mm.default"):
        intercept(op, _grouped_mm)


def _with_out_dtype(name: str, *args: Any, beta: complex = 1, alpha: complex = 1) -> Tensor:
    """The rules are in ATen/native/cuda/Blas.cpp, and the last in ATen/cuda/CUDABlas.cpp."""
    *addends, a, b, dtype = args
    require(a.dtype == b.dtype, "mat1 and mat2 must have the same dtype")
    require(
        dtype == a.dtype or (dtype == torch.float32 and a.dtype in (torch.half, torch.bfloat16)),
        "out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs",
    )
    require(
        all(addend.dtype in (a.dtype, dtype) for addend in addends),
        "self dtype must match either out_dtype or mat1 dtype",
    )
    if dtype == a.dtype:
        factors = {"beta": beta, "alpha": alpha} if addends else {}
        with torch._C._DisableAutocast():
            result: Tensor = getattr(torch, name)(*args[:-1], **factors)
        return result
    require(
        a.dtype != torch.bfloat16 or is_at_least((8, 0)),
        "gemm input type at::BFloat16 and output type float is only supported for CUDA devices "
        "with compute capability 8.0 or higher",
    )
    return _float32_product(name, [*args[:-1]], beta, alpha)


@on_host("(str name, Tensor[] operands, Scalar beta, Scalar alpha) -> Tensor")
def _float32_product(name: str, operands: list[Tensor], beta: complex, alpha: complex) -> Tensor:
    factors = {"beta": beta, "alpha": alpha} if len(operands) == 3 else {}
    result: Tensor = getattr(torch, name)(*(operand.float() for operand in operands), **factors)
    return result


def _int_mm(proceed: Callable[..., Tensor], a: Tensor, b: Tensor, **out: Tensor) -> Tensor:
    """ATen/native/cuda/Blas.cpp"""
    if a.dim() == b.dim() == 2:
        require(len(a) > 16, f"self.size(0) needs to be greater than 16, but got {len(a)}")
        for name, size in (("self", a.size(1)), ("mat2", b.size(1))):
            require(
                size > 0 and size % 8 == 0,
                f"{name}.size(1) needs to be greater than 0 and a multiple of 8, but got {size}",
            )
    return proceed(a, b, **out)


def _grouped_mm(proceed: Callable[..., Tensor], a: Tensor, b: Tensor, *options: Any) -> Tensor:
    """ATen/native/cuda/GroupedBlas.cpp: as there, all but one kernel wait for the offsets."""
    has_kernel = card.gpu is None or card.gpu.capability[0] in (9, 10)
    if has_kernel and a.dtype == b.dtype == torch.bfloat16:
        return _grouped_product(a, b, *options)
    with torch._C._DisableAutocast():
        return proceed(a, b, *options)


@on_host(
    "(Tensor a, Tensor b, Tensor? ends=None, Tensor? bias=None, ScalarType? dtype=None) -> Tensor"
)
def _grouped_product(*args: Any) -> Tensor:
    return torch._grouped_mm(*args)
