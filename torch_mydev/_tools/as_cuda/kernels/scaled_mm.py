"""Products of float8 and float4 matrices, by the rules of ATen/native/cuda/ScaledBlas.cpp."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_mydev._tools.as_cuda.kernels.host import implement, is_at_least, require, with_out
from torch_mydev._tools.as_cuda.rules.intercept import on_host

# The rows and columns of an operand that share a scale, where 0 stands for all.
Block = tuple[int, int]
_TENSOR, _ROW, _1X16, _1X32, _1X128, _128X128 = (
    (0, 0),
    (1, 0),
    (1, 16),
    (1, 32),
    (1, 128),
    (128, 128),
)
_RECIPES = {
    "TensorWise": _TENSOR,
    "RowWise": _ROW,
    "BlockWise1x16": _1X16,
    "BlockWise1x32": _1X32,
    "BlockWise1x128": _1X128,
    "BlockWise128x128": _128X128,
}
# In the order in which _scaled_mm tries them.
_PAIRS = (
    *((_TENSOR, _TENSOR), (_ROW, _ROW)),
    *((_128X128, _1X128), (_1X128, _128X128), (_1X128, _1X128)),
    *((_1X32, _1X32), (_1X16, _1X16)),
)
# The scales of these are swizzled, and have these dtypes. All others are float32.
_SWIZZLED = {_1X16: torch.float8_e4m3fn, _1X32: torch.float8_e8m0fnu}
_FLOAT4 = torch.float4_e2m1fn_x2
_FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class _Operand(NamedTuple):
    """The second matrix is transposed, so that both are summed along their rows."""

    matrix: Tensor
    scale: Tensor
    block: Block

    def grid(self) -> tuple[int, int]:
        sizes = len(self.matrix), self.matrix.size(1) * (1 + (self.matrix.dtype == _FLOAT4))
        rows, columns = (
            math.ceil(n / b) if b else 1 for n, b in zip(sizes, self.block, strict=True)
        )
        return rows, columns

    def fits(self) -> bool:
        scale, (rows, columns) = self.scale, self.grid()
        if scale.dtype != _SWIZZLED.get(self.block, torch.float32):
            return False
        if self.block in _SWIZZLED:
            return scale.numel() == (rows + -rows % 128) * (columns + -columns % 4)
        return scale.numel() == 1 if self.block == _TENSOR else scale.shape == (rows, columns)


def install() -> None:
    implement("_scaled_mm.default", _scaled_mm)
    implement("_scaled_mm.out", with_out(_scaled_mm))
    implement("_scaled_mm_v2.default", _scaled_mm_v2)
    implement("_scaled_mm_v2.out", with_out(_scaled_mm_v2))


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    _check_matrices(a, b)
    dtype = dtype or a.dtype
    factors = [scale_result] if scale_result is not None and dtype.itemsize == 1 else []
    for block_a, block_b in _PAIRS:
        first = _Operand(a, scale_a, block_a)
        second = _Operand(b.T, scale_b if block_b in _SWIZZLED else scale_b.t(), block_b)
        if first.fits() and second.fits():
            break
    return _multiply(first, second, bias, dtype, [], factors, RuntimeError)


def _scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    scales_a: list[Tensor],
    recipes_a: list[int],
    swizzles_a: list[int],
    scales_b: list[Tensor],
    recipes_b: list[int],
    swizzles_b: list[int],
    bias: Tensor | None,
    dtype: torch.dtype | None,
    *hints: Any,
) -> Tensor:
    _check_matrices(a, b)
    first = _operand(a, scales_a[0], recipes_a[0], swizzles_a)
    second = _operand(b.T, scales_b[0], recipes_b[0], swizzles_b)
    # NVFP4 has a second scale, for the whole tensor.
    factors = [*scales_a[1:], *scales_b[1:]]
    return _multiply(first, second, bias, dtype or a.dtype, factors, [], ValueError)


def _operand(matrix: Tensor, scale: Tensor, recipe: int, swizzles: list[int]) -> _Operand:
    block = _RECIPES[torch.nn.functional.ScalingType(recipe).name]
    if block in _SWIZZLED:
        require(any(swizzles), "scales must be swizzled to SWIZZLE_32_4_4 format", ValueError)
    elif block == _ROW:
        scale = scale.reshape(-1, 1)
    elif block == _128X128:  # These come transposed, and padded.
        scale = scale.t()[:, : math.ceil(matrix.size(1) / 128)]
    return _Operand(matrix, scale, block)


def _check_matrices(a: Tensor, b: Tensor) -> None:
    require(
        is_at_least((8, 9)),
        "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 or "
        "8.9, or ROCm MI300+",
    )
    for name, matrix in (("mat1", a), ("mat2", b)):
        require(matrix.dim() == 2, f"{name} must be a matrix")
        require(
            matrix.is_floating_point() and matrix.itemsize == 1,
            f"Expected {name} to be Float8 or Float4_x2 matrix got {matrix.dtype}",
        )
        # Those are ROCm's. From ATen/cuda/CUDADataType.h.
        require(
            matrix.dtype not in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
            f"Cannot convert ScalarType {matrix.dtype} to cudaDataType.",
        )
    (m, k), (rows, n) = a.shape, b.shape
    require(k == rows, f"mat1 and mat2 shapes cannot be multiplied ({m}x{k} and {rows}x{n})")
    require(
        k % 16 == 0,
        f"Expected trailing dimension of mat1 to be divisible by 16 but got mat1 shape: ({m}x{k}).",
    )
    require(n % 16 == 0, f"mat2 shape ({k}x{n}) must be divisible by 16")
    require(
        not a.dtype == b.dtype == torch.float8_e5m2,
        "Multiplication of two Float8_e5m2 matrices is not supported",
        ValueError,
    )
    require(
        is_at_least((10, 0)) or 0 in (m, k, n) or a.stride(1) == b.stride(0) == 1,
        "Only multiplication of row-major and column-major matrices is supported by cuBLASLt",
    )


def _multiply(
    a: _Operand,
    b: _Operand,
    bias: Tensor | None,
    dtype: torch.dtype,
    before_bias: list[Tensor],
    after_bias: list[Tensor],
    error: type[Exception],
) -> Tensor:
    require(
        (a.block, b.block) in _PAIRS and a.fits() and b.fits(),
        "Invalid scaling configuration. Scales are float32, and either single values, or of "
        f"shapes ({len(a.matrix)}, 1) and (1, {len(b.matrix)}), or one per block.",
        error,
    )
    require(
        a.block not in _SWIZZLED or is_at_least((10, 0)),
        "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED: MX and NVFP4 scales need compute capability 10.0",
    )
    if bias is not None:
        rows = len(b.matrix)
        require(bias.numel() == rows, f"Bias must be size {rows} but got {bias.numel()}", error)
        require(dtype != torch.float32, "Bias is not supported when out_dtype is set to Float32")
        allowed = (dtype,) if dtype.itemsize == 2 else (torch.bfloat16, torch.float16)
        require(bias.dtype in allowed, f"Bias must be one of {allowed}, but got {bias.dtype}")
    return _scaled_product(*a, *b, bias, dtype, before_bias, after_bias)


@on_host(
    "(Tensor a, Tensor scale_a, int[] block_a, Tensor b, Tensor scale_b, int[] block_b, "
    "Tensor? bias, ScalarType dtype, Tensor[] before_bias, Tensor[] after_bias) -> Tensor"
)
def _scaled_product(*args: Any) -> Tensor:
    bias, dtype, before_bias, after_bias = args[6:]
    result = _values(*args[:3]) @ _values(*args[3:6]).T
    for factor in before_bias:
        result *= factor.reshape(())
    if bias is not None:
        result += bias.flatten()
    for factor in after_bias:
        result *= factor.reshape(())
    if dtype.itemsize == 1:  # cuBLAS saturates.
        result.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return result.to(dtype)


def _values(matrix: Tensor, scale: Tensor, sizes: list[int]) -> Tensor:
    block = sizes[0], sizes[1]
    rows, columns = _Operand(matrix, scale, block).grid()
    if matrix.dtype == _FLOAT4:
        table = scale.new_tensor(_FLOAT4_VALUES, dtype=torch.float32)
        pairs = matrix.view(torch.uint8).int()
        matrix = torch.cat([table, -table])[torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)]
    scale = scale.float()
    if block in _SWIZZLED:
        # Tiles of 128 rows and 4 columns, each stored as 32 x 4 x 4 (cuBLAS's "1D block scaling").
        tiles = scale.reshape(math.ceil(rows / 128), math.ceil(columns / 4), 32, 4, 4)
        scale = tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)
    for dim, size in enumerate(block):
        if size:
            scale = scale.repeat_interleave(size, dim).narrow(dim, 0, matrix.size(dim))
    return matrix.float() * (scale.reshape(()) if block == _TENSOR else scale)
