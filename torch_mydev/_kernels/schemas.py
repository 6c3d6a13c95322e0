"""What an op's schema says, and calls that follow it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

Op = torch._ops.OpOverload


@functools.cache
def find(name: str) -> Op:
    """From a name like "aten::add.Tensor" or "dot". Raises ValueError."""
    namespace, _, rest = name.strip().rpartition("::")
    base, _, overload = rest.partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
    if not isinstance(packet, torch._ops.OpOverloadPacket):
        raise ValueError(f'torch has no op "{name}"; write it like "aten::add.Tensor"')
    if (overload or "default") not in packet.overloads():
        known = ", ".join(
            f"{base}.{other}".removesuffix(".default") for other in packet.overloads()
        )
        raise ValueError(f'torch has no op "{name}", but has {known}')
    op: Op = getattr(packet, overload or "default")
    return op


def call(function: Callable[..., Any], op: Op, arguments: Sequence[Any]) -> Any:
    """`arguments` are all of the schema's, in its order."""
    pairs = list(zip(op._schema.arguments, arguments, strict=True))
    args = [value for parameter, value in pairs if not parameter.kwarg_only]
    return function(
        *args, **{parameter.name: value for parameter, value in pairs if parameter.kwarg_only}
    )


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def mixes_floats(tensors: Sequence[torch.Tensor]) -> bool:
    return len({x.dtype for x in tensors if x.is_floating_point()}) > 1


def share_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


def written(op: Op, arguments: Sequence[Any]) -> list[torch.Tensor]:
    pairs = zip(op._schema.arguments, arguments, strict=True)
    return tensors_in([value for parameter, value in pairs if parameter.is_write])


def overlaps_itself(x: torch.Tensor) -> bool:
    return any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True))


def writes_overlap(op: Op, arguments: Sequence[Any]) -> bool:
    """Whether a tensor that the op writes may overlap itself or another argument."""
    tensors = tensors_in(arguments)
    return any(
        overlaps_itself(target) or sum(share_storage(target, x) for x in tensors) > 1
        for target in written(op, arguments)
    )


def on_meta(arguments: Sequence[Any]) -> list[Any]:
    """The same call with no memory. Its results are shaped as fake tensors are."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not (value.is_cpu and value.dim() == 0):
            return torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device="meta"
            )
        if isinstance(value, torch.Generator):
            return None
        return torch.device("meta") if isinstance(value, torch.device) else value

    return list(tree_map(convert, list(arguments)))


@functools.cache
def functional_form(op: Op) -> Op | None:
    """Of an op that is in place, or has `out` arguments."""
    inputs = [(x.name, str(x.type)) for x in op._schema.arguments if not x.is_out]
    base = op.overloadpacket.__name__
    packet = getattr(torch.ops.aten, base.removesuffix("_"), None)
    for overload in packet.overloads() if packet else ():
        other: Op = getattr(packet, overload)
        schema = other._schema
        has_aliases = any(x.alias_info for x in (*schema.arguments, *schema.returns))
        if not has_aliases and [(x.name, str(x.type)) for x in schema.arguments] == inputs:
            return other
    return None
