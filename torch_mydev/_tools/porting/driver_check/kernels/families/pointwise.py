"""The pointwise ops of aten, each against its own kernel for the CPU."""

import functools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import (
    Case,
    Draw,
    NoCase,
    Shape,
    name_of,
)
from torch_mydev._tools.porting.driver_check.kernels.entry import ANY, FLOATS, Cases, Entry
from torch_mydev._tools.porting.driver_check.kernels.families.elementwise import LARGE, SMALL

_REALS = [0.0, -0.0, 1, -1, 0.5, -0.5, 2.5, -1.5, 2, 1e-4, -1e-4, 20, -20, 100, -100]
_REALS += [math.inf, -math.inf, math.nan]
# More elements than a grid of 1024 groups of 1024 has threads.
_HUGE = (1031, 1021)
# Their results' signs are defined at zero too.
_SIGNED = ("abs", "copysign", "neg")
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder", "true_divide")
# Their usual formulas add a term to one of about 1, so a small result keeps few digits.
_CANCELLING = (
    *("celu", "digamma", "elu", "hardsigmoid", "igamma", "lgamma", "logaddexp", "mish", "selu"),
    *("silu_backward", "sinc", "softplus", "special_"),
)


@functools.cache
def aten_overloads() -> frozenset[str]:
    return frozenset(n for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))


def pointwise_entries() -> Iterator[Entry]:
    for full_name in sorted(aten_overloads()):
        name = full_name.removeprefix("aten::")
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        is_untagged = name == "floor_divide"  # The header counts it, though torch does not.
        if (
            op is None
            or not (is_untagged or torch.Tag.pointwise in op.tags)
            or op._schema.is_mutable
        ):
            continue
        kinds = {argument.name: str(argument.type) for argument in op._schema.arguments}
        results = [str(result.type) for result in op._schema.returns]
        if results == ["Tensor"] and set(kinds.values()) <= {"Tensor", "number", "float"}:
            tensors = [argument for argument, kind in kinds.items() if kind == "Tensor"]
            numbers = [argument for argument in kinds if argument not in tensors]
            cases = Cases(
                partial(_case, op, tensors, numbers), [*SMALL, ((29, 71),)], [*LARGE, (_HUGE,)]
            )
            operands, later = " ".join([*tensors, "-> output"]), ANY[len(FLOATS) :]
            yield Entry(
                name,
                int(is_untagged),
                FLOATS,
                operands,
                " ".join(numbers),
                name,
                cases,
                False,
                later,
            )


def _values(d: Draw, op: str, argument: str, shape: Shape) -> Tensor:
    if argument in ("condition", "mask"):
        return d.input(d.whole(shape, 0, 2), torch.bool)
    if d.dtype.is_floating_point:
        return d.input(d.sprinkle(d.normal(shape) * 2, _REALS, 0.4))
    if d.dtype == torch.bool:
        return d.input(d.any_values(shape))
    values = d.whole(shape, -9, 10).to(d.dtype)
    if op != "lcm":  # Its sign after an overflow depends on the order of its steps.
        values = torch.where(d.whole(shape, 0, 4) == 0, d.any_values(shape), values)
    if op in _DIVISIONS:
        # Dividing by zero, or the least integer by -1, has no result, and may stop the process.
        is_unsafe = values == (0 if argument == "other" else torch.iinfo(d.dtype).min)
        values = values.masked_fill(is_unsafe, 3)
    return d.input(values)


def _numbers(d: Draw, names: list[str]) -> dict[str, Any]:
    options: tuple[float, ...] = (0.3, 1.0, 2.5, -1.5, 0.5, 2.0, -0.5, 3.0, -1.0)
    if not d.dtype.is_floating_point:
        options = (1, 0) if d.dtype == torch.bool else (1, 2, 3, 7, -3)[: 4 + d.dtype.is_signed]
    values = [d.pick(*options) for _ in names]
    return dict(zip(names, sorted(values) if "min_val" in names else values, strict=True))


def _case(op: Any, tensors: list[str], numbers: list[str], d: Draw, shape: Shape) -> Case:
    if shape == _HUGE and d.dtype != torch.float32:
        raise NoCase("only float32 gets the largest case, which is slow")
    packet = op._schema.name.removeprefix("aten::")
    inputs = {name: _values(d, packet, name, shape) for name in tensors}
    scalars = _numbers(d, numbers)

    def on_cpu(dtype: torch.dtype, **changed: Any) -> Tensor:
        given = {
            n: x.to(dtype if x.dtype == d.dtype else x.dtype).contiguous()
            for n, x in inputs.items()
        }
        typed = {n: bool(x) for n, x in scalars.items()} if dtype == torch.bool else scalars
        result: Tensor = op(**(given | typed | changed))
        return result

    try:
        own = on_cpu(d.dtype)
    except (RuntimeError, NotImplementedError) as error:
        raise NoCase(f"the CPU refuses it: {str(error).splitlines()[0]}") from None
    if own.dtype not in (d.dtype, torch.bool) or (d.minor == 0 and own.dtype != d.dtype):
        raise NoCase(f"the op's result is {name_of(own.dtype)}, so it is never launched")

    if own.is_floating_point():
        want = on_cpu(torch.float64)
        wide = {n: x.double() for n, x in inputs.items() if x.is_floating_point()} | scalars
        size = want.abs() + _sensitivity(partial(on_cpu, torch.float64), wide, want)
        if packet.startswith(_CANCELLING):
            size += math.prod(1 + abs(x) for x in wide.values())
        output = d.near(want, size)
    else:
        output = d.exactly(own, own.dtype)
    if d.dtype.is_floating_point:
        # The CPU may round a number or a step to the dtype, or overflow on the way.
        output.also = [own, on_cpu(d.wide)]
    output.has_signed_zeros = packet in _SIGNED
    aliases = [x for x in inputs.values() if x.dtype == own.dtype and 0 not in x.stride()]
    is_in_place = d.pick(False, True, False)
    if aliases and is_in_place:
        output.before = d.random.choice(aliases)
    return Case(list(inputs.values()), [output], list(scalars.values()))


def _sensitivity(op: Callable[..., Tensor], arguments: dict[str, Any], want: Tensor) -> Tensor:
    """The sum of |x * df/dx|, which is what one rounding of each argument costs, in epsilons."""
    total, step = torch.zeros_like(want), 2.0**-26
    for name, x in arguments.items():
        up, down = ((op(**{name: x * (1 + by)}) - want).abs() for by in (step, -step))
        # At a jump, as of round() at 2.5, the flat side counts.
        total += torch.minimum(up, down).nan_to_num(0, 0, 0) / step
    return total
