"""`op@extreme` for elementwise ops: every extreme value, and every pair of them, in one tensor."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo

from torch_mydev.conformance._inputs import extremes
from torch_mydev.conformance._judging.moving import is_inexact, widest
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.trees import leaves
from torch_mydev.conformance._suites.ops import traits
from torch_mydev.conformance._suites.ops.calls import Forms, rules_for
from torch_mydev.conformance._suites.ops.samples import like
from torch_mydev.conformance._suites.ops.seeds import Derived, Maker, Seed, seeds_of

_CASTS = {
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
}
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder", "__rmod__", "gcd", "lcm")
_POWERS = ("pow", "__rpow__", "ldexp", "bitwise_left_shift", "bitwise_right_shift")
# Series and recurrences. Far out, each library has its own limits, and some never end.
_SERIES = ("igamma", "igammac", "polygamma", "special.polygamma", "special.zeta", "digamma")
_NUMBERS = (0.5, -0.5, 2, -1, 0, 1.0, 3, -2.0, 1e-7, 1e5, math.inf, math.nan)


def makers(op: OpInfo, run: Run, dtype: torch.dtype) -> Iterator[Maker]:
    is_standard = traits.is_standard(op)
    is_checkable = is_standard or widest(dtype) != dtype  # The CPU may itself be wrong there.
    rules = rules_for(
        op,
        run,
        dtype,
        at_limits=True,
        counts_digits=is_checkable and not dtype.is_complex,
        keeps_signs=is_standard,
    )
    is_binary = isinstance(op, BinaryUfuncInfo)
    takes_a_number = is_binary and (op.supports_one_python_scalar or op.supports_rhs_python_scalar)

    def make(seed: Seed, left: Any, right: Any, gradients: bool = False, **more: Any) -> Derived:
        sample = seed.cast(seed.tree, dtype)
        operands = _defined(op, dtype, left, right if is_binary else None)
        gradients = gradients and dtype in op.supported_backward_dtypes("cpu")
        first, *others = (
            x.requires_grad_(gradients) if torch.is_tensor(x) else x for x in operands
        )
        made = like(sample, (first, (*others, *sample.args[is_binary:]), sample.kwargs))
        made.broadcasts_input = False
        return Derived(made, dataclasses.replace(rules, **more), Forms(in_place=not gradients))

    seeds = _with_other_options(seeds_of(op, dtype), is_binary)
    for seed in seeds:
        with_seed = functools.partial(functools.partial, make, seed)
        if dtype.is_complex:
            values = extremes.complex_numbers(dtype)
            values = values if is_checkable else values[6:-6]
            yield with_seed(values, values)
            if is_binary and op.supports_rhs_python_scalar and not op.name.startswith("__r"):
                yield with_seed(torch.cat([values[6:-6], values[:1] * 0]), 2)
            continue
        if not is_inexact(dtype):
            values = extremes.integers(dtype)
            yield with_seed(values, values)
            numbers: list[float] = [*extremes.past_exact_floats(dtype), -3, 0, 1, 2, 5]
        else:
            values = extremes.finite_floats(dtype, to_the_limits=is_checkable)
            values = torch.cat([values, extremes.beside(leaves(seed.tree), dtype)])
            special = torch.tensor(extremes.NON_FINITE, dtype=dtype)
            few = torch.cat([values[::3], torch.tensor([1, -1, 2, -2, 0.5, -0.5], dtype=dtype)])
            yield with_seed(torch.cat([values, special]), torch.cat([few, -few[:1], special]))
            tame = values[(values.abs() < 1e7) & ((values.abs() > 1e-11) | (values == 0))]
            yield with_seed(tame, tame[::3], gradients=True)
            numbers, values = list(_NUMBERS), torch.cat([values, special])
        for number in numbers if takes_a_number and seed is seeds[0] else ():
            yield with_seed(values, number)
    # These come last, so that a device that flushes them is told of its other faults first.
    for seed in seeds[:1] if dtype.is_floating_point and is_checkable else ():
        small = extremes.denormals(dtype)
        others = torch.cat([small, torch.tensor([0, 1, 0.25, 1e4], dtype=dtype)])
        yield functools.partial(make, seed, small, others, keeps_denormals=True)


def _with_other_options(seeds: list[Seed], is_binary: bool) -> list[Seed]:
    """Their tensors are replaced, so only their other arguments tell them apart."""
    distinct: dict[str, Seed] = {}
    for seed in sorted(seeds, key=lambda seed: len(seed.tree[2])):
        distinct.setdefault(repr((seed.tree[1][is_binary:], seed.tree[2])), seed)
    return list(distinct.values())[:3]


def _defined(op: OpInfo, dtype: torch.dtype, left: torch.Tensor, right: Any) -> list[Any]:
    """Each left with each right, less those for which C, or torch, leaves the result open."""
    if right is None:
        return [left[_is_defined(op, left, left)]]
    if not torch.is_tensor(right):
        beside = torch.full(left.shape, right, dtype=torch.float64 if is_inexact(dtype) else None)
        return [left[_is_defined(op, left, beside)], right]
    left, right = (x.flatten() for x in torch.meshgrid(left, right, indexing="ij"))
    kept = _is_defined(op, left, right)
    return [left[kept], right[kept]]


def _is_defined(op: OpInfo, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    everywhere = torch.ones(left.shape, dtype=torch.bool)
    if left.is_complex():
        return everywhere if op.name not in _CASTS else (left.real >= 0) & (left.real < 100)
    x, y = left.double(), right.double()
    if op.name in ("__rpow__", "__rmod__"):
        x, y = y, x
    if op.name in _CASTS and left.is_floating_point():
        info = torch.iinfo(_CASTS[op.name])
        return (x >= info.min) & (x < info.max)
    if "polynomial" in op.name:
        return (x.abs() <= 2) & (y >= 0) & (y <= 20) & (y == y.round())
    if op.name in _SERIES:
        return (x > 1e-3) & (x < 100) & (y > 1e-3) & (y < 100)
    if op.name.startswith("mvlgamma"):
        return x > 3
    if left.is_floating_point():
        return everywhere
    if op.name in _DIVISIONS:
        least = torch.iinfo(left.dtype).min or -1  # Its negation overflows.
        return (y != 0) & (x != least) & (y != least)
    if op.name in _POWERS:
        return (y >= 0) & (y < 8 * left.itemsize)
    return everywhere
