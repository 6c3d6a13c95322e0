"""Python source for values, with no name in it but `torch` and `device`."""

import base64
import dataclasses
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any

import torch

_MOST_LISTED, _MOST_EXCEPTIONS = 200, 12
_SEEDED = "generator=torch.Generator().manual_seed({})"
_EIGHTHS = "torch.randint(-16, 17, {shape}, " + _SEEDED + ") / 8"
# From the simplest.
_SIMPLE = (
    "torch.ones({shape})",
    "torch.arange({count}).view({shape}) % 7",
    "torch.arange({count}).view({shape})",
    "torch.rand({shape}, " + _SEEDED.format(0) + ")",
    "torch.randn({shape}, " + _SEEDED.format(0) + ") * 4",
)
_KNOWN = (*_SIMPLE, *(_EIGHTHS.replace("{}", str(seed)) for seed in range(4)))


class Unwritable(ValueError):
    """It has no source in plain torch."""


def simple_values(
    like: torch.Tensor, formulas: tuple[str, ...] = _SIMPLE
) -> Iterator[tuple[str, torch.Tensor]]:
    """Tensors of that shape and dtype that take one line to make, each with that line."""
    for formula in formulas:
        source = formula.format(shape=list(like.shape), count=like.numel())
        values = eval(source, {"torch": torch})
        if values.dtype != like.dtype:
            is_call = source.endswith(")")
            source = f"{source if is_call else f'({source})'}.to({like.dtype})"
        yield source, values.to(like.dtype)


def is_constant(tensor: torch.Tensor) -> bool:
    return bool((_bits(tensor) == _bits(tensor)[:1]).all())


def of_value(value: Any) -> str:
    """For anything but a tensor or a container."""
    if isinstance(value, float) and not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else "torch.inf" if value > 0 else "-torch.inf"
    if isinstance(value, complex):
        return f"complex({of_value(value.real)}, {of_value(value.imag)})"
    if isinstance(value, torch.device):
        return "device"
    plain = (bool, int, float, str, torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
    if value is None or value is ... or type(value) in plain:
        return repr(value)
    if dataclasses.is_dataclass(value) and hasattr(torch.nn, type(value).__name__):
        return f"torch.nn.{value!r}"
    raise Unwritable(type(value).__name__)


def assignments(name: str, tensor: torch.Tensor, *, is_moved: bool) -> list[str]:
    """Lines that make a tensor like it, with its strides and its offset."""
    move = ".to(device)" if is_moved else ""
    grad = ".requires_grad_()" if tensor.requires_grad else ""
    tensor = tensor.detach()
    if tensor.is_nested:
        pieces = [
            assignments(f"{name}_{i}", t, is_moved=False) for i, t in enumerate(tensor.unbind())
        ]
        names = ", ".join(f"{name}_{i}" for i in range(len(pieces)))
        whole = f"torch.nested.nested_tensor([{names}], layout={tensor.layout}, device=device)"
        return [*(line for piece in pieces for line in piece), f"{name} = {whole}{grad}"]
    if tensor.layout != torch.strided:
        is_blocked = tensor.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocks = f", blocksize={list(tensor.values().shape[-2:])}" if is_blocked else ""
        last = f".to_sparse(layout={tensor.layout}{blocks}){move}{grad}"
        return _then(name, _dense(name, tensor.to_dense()), last)
    if tensor.is_quantized:
        raise Unwritable("a quantized tensor")
    if tensor.is_conj():
        return _then(name, _dense(name, tensor.conj()), f"{move}.conj(){grad}")
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    if tensor.is_contiguous() and length == tensor.numel():
        return _then(name, _dense(name, tensor), move + grad)

    place = f"{list(tensor.stride())}, {tensor.storage_offset()}"
    once = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
    filler = "torch.nan" if tensor.is_floating_point() or tensor.is_complex() else "1"
    return [
        *_dense(name, once),
        f"storage = torch.full([{length}], {filler}, dtype={tensor.dtype})",
        f"storage.as_strided({list(once.shape)}, {place}).copy_({name})",
        f"{name} = storage{move}.as_strided({list(tensor.shape)}, {place}){grad}",
    ]


def with_drawn_values(source: str) -> str:
    """With any values in the place of those floats that are too many to list."""
    start = r"import base64, zlib\n *(\w+) = torch.frombuffer"
    packed = start + r"\(.*, dtype=(torch.b?float\d+)\).view(\(.*?\)).clone\(\)"
    return re.sub(packed, r"\1 = torch.rand\3.to(\2)", source)


def _then(name: str, lines: list[str], calls: str) -> list[str]:
    if len(lines) == 1 and lines[0].endswith(")"):
        return [lines[0] + calls]
    return [*lines, f"{name} = {name}{calls}"] if calls else lines


def _dense(name: str, tensor: torch.Tensor) -> list[str]:
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    shape, count = list(tensor.shape), tensor.numel()
    dtype = "" if tensor.dtype == torch.float32 else f", dtype={tensor.dtype}"
    if not count:
        return [f"{name} = torch.empty({shape}{dtype})"]
    flat = tensor.flatten()
    if count > 8:
        for source, values in simple_values(tensor, _KNOWN):
            if torch.equal(_bits(values), _bits(tensor)):
                return [f"{name} = {source}"]
        _, first, counts = _bits(tensor)[:, 0].unique(return_inverse=True, return_counts=True)
        usual = int((first == counts.argmax()).nonzero()[0])
        others = (_bits(tensor) != _bits(tensor)[usual]).any(1).nonzero().flatten().tolist()
        if len(others) <= min(_MOST_EXCEPTIONS, count // 4):
            lines = [f"{name} = torch.full({shape}, {_listed(flat[usual])}, dtype={tensor.dtype})"]
            return lines + [f"{name}.view(-1)[{i}] = {_listed(flat[i])}" for i in others]
    if count <= _MOST_LISTED:
        return [f"{name} = torch.tensor({_listed(tensor)}{dtype})"]
    packed = base64.b64encode(zlib.compress(_bits(tensor).numpy().tobytes())).decode()
    data = f'bytearray(zlib.decompress(base64.b64decode("{packed}")))'
    return [
        "import base64, zlib",
        f"{name} = torch.frombuffer({data}, dtype={tensor.dtype}).view({shape}).clone()",
    ]


def _listed(tensor: torch.Tensor) -> str:
    if tensor.dim():
        return f"[{', '.join(map(_listed, tensor))}]"
    value = tensor.item()
    if isinstance(value, float) and math.isfinite(value):  # The fewest digits that give it back.
        short = (float(f"{value:.{digits}g}") for digits in range(1, 18))
        value = next(
            (
                x
                for x in short
                if torch.tensor(x, dtype=torch.float64).to(tensor.dtype).item() == value
            ),
            value,
        )
    return of_value(value)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """A row for each element."""
    words = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64)
    return tensor.detach().resolve_conj().resolve_neg().reshape(-1, 1).contiguous().view(words)
