"""`op@extreme`: values at the edges of a dtype, wherever the op's result is defined."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.testing._internal.opinfo.core import OpInfo

from torch_mydev.conformance._inputs import extremes
from torch_mydev.conformance._inputs.axes import Axis, Place, Sizes
from torch_mydev.conformance._inputs.extremes import Change, around, drawn_from, holding, scaled_to
from torch_mydev.conformance._judging.moving import is_inexact
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.trees import leaves, tensors_in
from torch_mydev.conformance._suites.ops import elementwise, traits
from torch_mydev.conformance._suites.ops.calls import Forms, call_on_cpu, rules_for
from torch_mydev.conformance._suites.ops.samples import Arguments, arguments, like
from torch_mydev.conformance._suites.ops.seeds import Derived, Maker, Seed, judge_all, seeds_of

_NO_EDGES = (torch.bool, torch.complex32)
_SORTED_OPERAND = {"searchsorted": 0, "bucketize": 1}
# Ties and NaN must also survive idle lanes, and the step that joins the blocks of a row.
_ROWS = (4097, 100)


class _Variant(NamedTuple):
    change: Change
    operands: slice = slice(0, 1)  # Among the tensors that hold values.
    has_gradient: bool = False
    least_share: float = 1
    options: Mapping[str, Any] = {}


def dtypes_of(op: OpInfo) -> list[torch.dtype]:
    if traits.is_fixed(op) or traits.is_view(op):
        return []
    dtypes = [dtype for dtype in op.supported_dtypes("cpu") if dtype not in _NO_EDGES]
    if traits.is_elementwise(op):
        return dtypes
    # Only beside int16 values can a tensor of indices be told from them.
    has_integers = torch.int16 in dtypes
    return [d for d in dtypes if d.is_floating_point or (has_integers and not is_inexact(d))]


def quick_dtypes_of(op: OpInfo) -> list[torch.dtype]:
    return [
        torch.float16,
        torch.int64,
        *[torch.bfloat16, torch.int32, torch.complex64] * traits.is_elementwise(op),
    ]


def check(op: OpInfo, run: Run, dtype: torch.dtype) -> None:
    makers = elementwise.makers if traits.is_elementwise(op) else _makers
    judge_all(op, makers(op, run, dtype), run)


def _makers(op: OpInfo, run: Run, dtype: torch.dtype) -> Iterator[Maker]:
    def make(seed: Seed, tree: Arguments, variant: _Variant) -> Derived:
        sample = seed.cast(tree, dtype, gradients=variant.has_gradient)
        before, sizes = Sizes(tree), Sizes(arguments(sample))
        values = [
            n for n, x in enumerate(before.leaves) if torch.is_tensor(x) and seed.holds_values(x)
        ]
        changes = {
            n: variant.change(sizes.leaves[n].detach()).requires_grad_(
                sizes.leaves[n].requires_grad
            )
            for n in values[variant.operands]
        }
        if (edges := _SORTED_OPERAND.get(op.name, -1)) in changes:
            changes[edges] = changes[edges].sort().values
        has_nan = any(bool(tensor.isnan().any()) for tensor in changes.values())
        rules = rules_for(
            op, run, dtype, at_limits=True, least_share=variant.least_share, is_given_nan=has_nan
        )
        first, args, kwargs = sizes.replaced(changes)
        return Derived(like(sample, (first, args, {**kwargs, **variant.options})), rules)

    def with_numbers(seed: Seed, changes: dict[int, Any]) -> Derived:
        sample = seed.cast(Sizes(seed.tree).replaced(changes), dtype, gradients=False)
        return Derived(sample, rules_for(op, run, dtype, at_limits=True), Forms(in_place=True))

    is_common = dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int64)
    most = (3 if dtype == torch.float32 else 2 if is_common else 1) * (1 if run.quick else 2)
    for number, seed in enumerate(seeds_of(op, dtype)[:most]):
        for changes in _extreme_numbers(op, seed, dtype):
            yield functools.partial(with_numbers, seed, changes)
        operands = sum(map(seed.holds_values, tensors_in(seed.tree)))
        if not operands:
            continue
        variants = _floats if dtype.is_floating_point else _integers
        for variant in variants(op, seed, dtype, operands):
            yield functools.partial(make, seed, seed.moderate, variant)
        if number < 2 and (seed.picks or operands == 1) and not traits.is_quadratic(op):
            for axis, length in itertools.product(_working_axes(seed), _ROWS[: 1 + (number == 0)]):
                if seed.growth.fits(axis, length, 1 << 17):
                    long = seed.growth.along({axis: length})
                    for variant in _in_long_rows(op, seed, dtype):
                        yield functools.partial(make, seed, long, variant)
        if run.quick and seed.is_composite:
            return


def _working_axes(seed: Seed) -> list[Axis]:
    """The last, and any that an argument may name as its dimension."""
    first = seed.tree[0]
    rank = first.dim() if torch.is_tensor(first) else 0
    dims = [n for n in [-1, *leaves(seed.tree)] if type(n) is int and -rank <= n < rank]
    places = {Place(0, dim % rank) for dim in dims}
    return [axis for axis in seed.growth.axes if axis.places & places and not axis.is_window]


def _floats(op: OpInfo, seed: Seed, dtype: torch.dtype, operands: int) -> Iterator[_Variant]:
    info, every = torch.finfo(dtype), slice(None)
    is_half = dtype == torch.float16
    if traits.takes_matrices(op):
        for size in (30, 1e-2) if is_half else (1e6, 1e-6):
            yield _Variant(scaled_to(size), least_share=0)
        return
    if not traits.smears(op):
        for number in range(min(operands, 1 if traits.skips_terms(op) else 3)):
            yield _Variant(holding(math.nan), slice(number, number + 1))
    if "beta" in seed.tree[2] and "add" in op.name:  # It promises not to read its input then.
        yield _Variant(holding(math.nan, math.inf, at=0), options={"beta": 0})
    if not traits.smears(op) and "attention" not in op.name:
        yield _Variant(holding(math.inf))
        yield _Variant(extremes.starting_with(-math.inf))
    yield _Variant(scaled_to(400), every, has_gradient=True)  # exp and float16's squares overflow.
    yield _Variant(around(-1000, 8), has_gradient=True)  # Squares cancel, and all are below zero.
    yield _Variant(scaled_to(2e-3 if is_half else 1e-12), least_share=0)
    yield _Variant(drawn_from(torch.tensor([-0.0, 0, 0, 1, -1, 2])), every, has_gradient=True)
    if bounds := [x for key, x in seed.tree[2].items() if key in ("min", "max") and x is not None]:
        yield _Variant(drawn_from(extremes.beside(bounds, dtype)))
    if seed.picks and "alpha" not in seed.tree[2]:  # With an alpha of 0, addr only seems to pick.
        edges = [info.max, -info.max, info.max / 2, 0, *extremes.denormals(dtype).tolist()]
        yield _Variant(drawn_from(torch.tensor(edges, dtype=dtype)), every, least_share=0)
        yield _Variant(drawn_from(torch.tensor([-info.max, -math.inf], dtype=dtype)), every)
    else:  # Their squares overflow, and in float16 so do their sums.
        yield _Variant(around(4e4, 2e4) if is_half else scaled_to(1e25))
        if is_half and traits.counts(op):
            yield _Variant(extremes.cancelling(32000))


def _integers(op: OpInfo, seed: Seed, dtype: torch.dtype, operands: int) -> Iterator[_Variant]:
    # Their integers are sizes, or are squared in float32.
    if op.name in ("bincount", "unravel_index", "cov", "corrcoef"):
        return
    for start in extremes.past_exact_floats(dtype):
        yield _Variant(around(start, 4), slice(None))
    info = torch.iinfo(dtype)
    yield _Variant(drawn_from(extremes.integers(dtype)), slice(None))
    yield _Variant(drawn_from(torch.tensor([info.min, info.min + 1], dtype=dtype)))


def _in_long_rows(op: OpInfo, seed: Seed, dtype: torch.dtype) -> Iterator[_Variant]:
    if seed.picks:
        yield _Variant(drawn_from(torch.arange(3)))
        # An idle lane must not count as a zero.
        yield from (_Variant(around(sign * 100, 8)) for sign in (1, -1)[: 1 + dtype.is_signed])
    if dtype.is_floating_point and not traits.smears(op):
        yield _Variant(holding(math.nan, at=0.9))
        yield _Variant(extremes.starting_with(-math.inf))
        yield _Variant(around(1000, 8))


def _extreme_numbers(op: OpInfo, seed: Seed, dtype: torch.dtype) -> Iterator[dict[int, Any]]:
    """Changes to the leaves that are Python numbers."""
    leaves = Sizes(seed.tree).leaves
    numbers = [n for n, leaf in enumerate(leaves) if type(leaf) in (int, float)]
    values: list[Any]
    if dtype.is_floating_point:
        values = [-math.inf, math.nan, -torch.finfo(dtype).max, torch.finfo(dtype).tiny, 1 / 3]
    else:
        values = [
            *extremes.past_exact_floats(dtype),
            torch.iinfo(dtype).max,
            torch.iinfo(dtype).min,
        ]
    if traits.takes_a_value(op) and numbers and _is_value(op, seed, numbers[-1]):
        yield from ({numbers[-1]: value} for value in values)
    if op.full_name in ("arange", "linspace") and len(numbers) > 1 and not dtype.is_floating_point:
        for start in extremes.past_exact_floats(dtype)[
            op.name == "linspace" and dtype.itemsize > 4 :
        ]:
            yield dict(zip(numbers, (start, start + 20, 3), strict=False))


def _is_value(op: OpInfo, seed: Seed, leaf: int) -> bool:
    try:
        return bool((call_on_cpu(op, Sizes(seed.tree).replaced({leaf: 77})) == 77).any())
    except Exception:
        return False
