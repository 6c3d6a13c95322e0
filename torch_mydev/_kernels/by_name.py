"""A driver's kernels with names like "aten::dot". mydev_kernels.h has their rules."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_mydev import _C
from torch_mydev._kernels.schemas import (
    Op,
    call,
    mixes_floats,
    on_meta,
    tensors_in,
    writes_overlap,
    written,
)

_DESCRIBE_A_RESULT = ("ScalarType", "Layout", "Device", "MemoryFormat")


def run(name: str, op: Op, arguments: list[Any]) -> Any:
    """The op's results, or NotImplemented."""
    tensors = tensors_in(arguments)
    # Meta kernels overlook both, and few kernels would expect either.
    if writes_overlap(op, arguments) or mixes_floats(tensors):
        return NotImplemented
    devices = [x.device for x in tensors if not x.is_cpu] + [
        x for x in arguments if isinstance(x, torch.device)
    ]
    device = torch.empty(0, device=devices[0]).device
    shaped_arguments = on_meta(arguments)
    try:
        shaped = call(op, op, shaped_arguments)
    except NotImplementedError:
        warnings.warn(
            f"the driver's kernel {name} is passed over where torch does not know the shapes of "
            "its results. A kernel in Python can launch it there.",
            stacklevel=1,
        )
        return NotImplemented
    except (RuntimeError, IndexError, ValueError, TypeError):  # The bridge raises it again.
        return NotImplemented
    targets = dict(zip(map(id, written(op, shaped_arguments)), written(op, arguments), strict=True))
    for like in written(op, shaped_arguments):
        if targets[id(like)].shape != like.shape:
            targets[id(like)].resize_(like.shape)

    outputs = list(targets.values())

    def allocate(like: Tensor) -> Tensor:
        if id(like) in targets:
            return targets[id(like)]
        outputs.append(torch.empty_like(like, device=device))
        return outputs[-1]

    results = tree_map_only(Tensor, allocate, shaped)
    inputs: list[Tensor | None] = []
    scalars: list[Any] = []
    for parameter, value in zip(op._schema.arguments, arguments, strict=True):
        if parameter.name != "pin_memory":
            scalars += _scalars(parameter.real_type, value)
            inputs += _operands(parameter.real_type, value, tensors, device)
    if NotImplemented in scalars:
        return NotImplemented
    if torch.Tag.nondeterministic_seeded in op.tags:
        generator = next((x for x in arguments if isinstance(x, torch.Generator)), None)
        inputs.append(_C.random_key(device, generator))
    return results if _C.launch(name, inputs, outputs, scalars) else NotImplemented


def _operands(
    kind: Any, value: Any, tensors: list[Tensor], device: torch.device
) -> Iterator[Tensor | None]:
    if "Tensor" not in str(kind):
        return
    for item in value if isinstance(value, list) else [value]:
        if item is None or isinstance(item, Tensor):
            yield item if item is None else item.to(device)
        else:  # A Python number, where the schema has a tensor.
            yield torch.full((), item, dtype=torch.result_type(tensors[0], item), device=device)


def _scalars(kind: Any, value: Any) -> Iterator[Any]:
    inner = kind.getElementType() if kind.kind() == "OptionalType" else kind
    if str(inner) in ("Tensor", "Generator", *_DESCRIBE_A_RESULT):
        return
    if inner is not kind:
        yield int(value is not None)
        yield from () if value is None else _scalars(inner, value)
    elif kind.kind() == "ListType":
        yield len(value)
        for item in value:
            yield from _scalars(kind.getElementType(), item)
    elif kind.kind() in ("FloatType", "NumberType"):
        is_exact = isinstance(value, float) or (isinstance(value, int) and float(value) == value)
        yield float(value) if is_exact else NotImplemented
    else:
        yield NotImplemented if isinstance(value, complex) else value
