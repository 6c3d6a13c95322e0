"""Products with 4-bit weights, as in ATen/native/cuda/int4mm.cu.

The packed layout is CUDA's, so that weights which were packed on a GPU give the same results here.
It is (rows / 8, columns / (16 * tiles), 32, tiles / 2) words. A word holds four bytes of one row,
which lie four apart: their high nibbles in its low half, and their low nibbles in its high half.
"""

import torch
from torch import Tensor

from torch_mydev._tools.as_cuda.kernels.host import implement, is_at_least, require
from torch_mydev._tools.as_cuda.rules.intercept import on_host

_NEEDS_AMPERE = "int4 weights need a GPU of compute capability 8.0 or higher"


def install() -> None:
    implement("_convert_weight_to_int4pack.default", _convert_weight)
    implement("_weight_int4pack_mm.default", _weight_mm)


def _convert_weight(weight: Tensor, tiles: int) -> Tensor:
    require(is_at_least((8, 0)), _NEEDS_AMPERE)
    require(weight.dim() == 2, "Expected in.dim() == 2 to be true, but got false.")
    require(weight.dtype == torch.uint8, "Expected in.dtype() == at::kByte to be true.")
    require(weight.is_contiguous(), "Expected in.is_contiguous() to be true, but got false.")
    require(tiles in (2, 4, 8), f"innerKTiles must be 2, 4 or 8, but is {tiles}")
    columns = weight.size(1) * 2
    require(columns % (tiles * 16) == 0, f"{columns} columns are no multiple of {tiles * 16}")
    return _pack_int4(weight, tiles)


def _weight_mm(input: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    require(is_at_least((8, 0)), _NEEDS_AMPERE)
    require(input.dtype == torch.bfloat16, "Expected A.dtype() == at::kBFloat16 to be true.")
    require(input.dim() == 2, "Expected A.dim() == 2 to be true, but got false.")
    require(input.is_contiguous(), "Expected A.is_contiguous() to be true, but got false.")
    columns = input.size(1)
    require(
        packed.dtype == torch.int32
        and packed.dim() == 4
        and packed.shape[1:].numel() == columns
        and packed.size(2) == 32,
        f"B is not a result of _convert_weight_to_int4pack for {columns} columns",
    )
    require(
        group in (32, 64, 128, 256) and columns % group == 0,
        f"qGroupSize must be 32, 64, 128 or 256 and divide {columns}, but is {group}",
    )
    shape = columns // group, packed.size(0) * 8, 2
    require(
        scales_and_zeros.shape[1:] == shape[1:] and len(scales_and_zeros) >= shape[0],
        f"qScaleAndZeros must have shape {shape}, but has {tuple(scales_and_zeros.shape)}",
    )
    return _int4_mm(input, packed, scales_and_zeros[: shape[0]])


@on_host("(Tensor weight, int tiles) -> Tensor")
def _pack_int4(weight: Tensor, tiles: int) -> Tensor:
    weight = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 8)).int()
    # By tile of rows, row, tile of columns, word, byte of the word, and thread.
    pairs = weight.view(len(weight) // 8, 8, -1, tiles // 2, 4, 4)
    words = torch.zeros_like(pairs[..., 0, :])
    for i, pair in enumerate(pairs.unbind(4)):
        words |= (pair >> 4) << 4 * i | (pair & 15) << 4 * i + 16
    return words.permute(0, 2, 1, 4, 3).flatten(2, 3).contiguous()


@on_host("(Tensor input, Tensor packed, Tensor scales_and_zeros) -> Tensor")
def _int4_mm(input: Tensor, packed: Tensor, scales_and_zeros: Tensor) -> Tensor:
    words = packed.unflatten(2, (8, 4)).permute(0, 2, 1, 4, 3)
    shifts = words.new_tensor([[[4 * i, 4 * i + 16]] for i in range(4)])
    levels = (words[..., None, :, None] >> shifts) & 15
    scales, zeros = scales_and_zeros.float().permute(2, 1, 0)[..., None]
    weight = torch.addcmul(zeros, levels.reshape(*scales.shape[:2], -1) - 8.0, scales)
    return (input.float() @ weight.flatten(1).bfloat16().float().T).bfloat16()
