"""`op@large`: samples grown past the sizes at which kernels change their path."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo

from torch_mydev.conformance._inputs import layouts
from torch_mydev.conformance._inputs.axes import Axis
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites.ops import traits
from torch_mydev.conformance._suites.ops.calls import OUT_KINDS, Forms, Layout, rules_for
from torch_mydev.conformance._suites.ops.seeds import Derived, Maker, Seed, judge_all, seeds_of

# Past a vector, a tile, a block, a grid and 2^16. Each leaves a tail, whatever the step.
_RAGGED = (17, 129, 1025, 4097, 16385, 65537)
_ALIGNED = (64, 256, 4096, 65536)  # Some paths are taken only by sizes that leave none.
_LONGEST = 2**20 + 1
_WORK = 1 << 21
_SEARCHED_IN_DEPTH = (torch.float32,)
_SEARCHED = (torch.float16, torch.bfloat16, torch.int64)
_FORMS = [
    Forms([Layout(layouts.transposed, of_others=False)]),
    Forms(in_place=True),
    Forms([Layout(layouts.channels_last)]),
    Forms(outs=OUT_KINDS[:1]),
    Forms([Layout(layouts.with_gaps)]),
    Forms([Layout(layouts.transposed, of_first=False)]),
]

Grow = tuple[Seed, Callable[[], Any], Forms]


def dtypes_of(op: OpInfo) -> list[torch.dtype]:
    return [] if traits.is_fixed(op) else list(op.supported_dtypes("cpu"))


def check(op: OpInfo, run: Run, dtype: torch.dtype) -> None:
    # A mean over 2^16 elements has gradients that all lie under torch's absolute tolerance.
    rules = rules_for(op, run, dtype, least_share=1 if traits.is_elementwise(op) else 1e-2)
    seeds = seeds_of(op, dtype)
    # Half precision has faults of its own only where values are summed.
    is_brief = run.quick and dtype != torch.float32 and bool(seeds) and not _sums(op, seeds[0])
    rounds: list[Iterator[Grow]] = [
        itertools.islice(_first_round(op, seeds), 1 if is_brief else None)
    ]
    if not run.quick or dtype == torch.float32:
        rounds.append(_with_other_options(op, seeds))
    if not run.quick and dtype in _SEARCHED + _SEARCHED_IN_DEPTH:
        rounds.append(_second_round(op, seeds))
    if not run.quick and dtype in _SEARCHED_IN_DEPTH:
        rounds.append(_third_round(op, seeds))

    def make(seed: Seed, grow: Callable[[], Any], forms: Forms) -> Derived:
        return Derived(seed.cast(grow(), dtype), rules, forms)

    makers: Iterator[Maker] = (functools.partial(make, *g) for g in itertools.chain(*rounds))
    judge_all(op, makers, run)


def _first_round(op: OpInfo, seeds: list[Seed]) -> Iterator[Grow]:
    """A fault that starts at some size mostly stays, so a quick run takes only the longest."""
    for seed in seeds[:1]:
        yield from _together(op, seed, _WORK // 8, _FORMS[0])
        for axis in _axes(op, seed):
            yield from _along(op, seed, axis, _RAGGED, Forms())


def _with_other_options(op: OpInfo, seeds: list[Seed]) -> Iterator[Grow]:
    for seed in seeds[1 : 1 if traits.is_elementwise(op) else 3]:
        for axis in _axes(op, seed):
            yield from _along(op, seed, axis, _RAGGED[:4], Forms())


def _second_round(op: OpInfo, seeds: list[Seed]) -> Iterator[Grow]:
    forms = itertools.cycle(_FORMS)
    for number, seed in enumerate(seeds[: 2 if traits.is_elementwise(op) else 4]):
        yield from _together(op, seed, _WORK // 8, next(forms), ragged=number > 0)
        for axis in _axes(op, seed):
            yield from _along(op, seed, axis, _RAGGED[:2], next(forms))
            yield from _along(op, seed, axis, _RAGGED if number else _ALIGNED[:3], Forms())
        if number < 2 and len(_axes(op, seed)) > 2:
            yield from _in_pairs(op, seed)


def _third_round(op: OpInfo, seeds: list[Seed]) -> Iterator[Grow]:
    forms = itertools.cycle(_FORMS[::-1])
    for number, seed in enumerate(seeds):
        yield from _together(op, seed, _WORK if number < 2 else _WORK // 8, next(forms))
        for axis in _axes(op, seed):
            for lengths in [_RAGGED[:1], _RAGGED[:3], _ALIGNED[:2]] if number < 2 else []:
                yield from _along(op, seed, axis, lengths, next(forms))
            if number == 0:
                yield from _along(op, seed, axis, _ALIGNED, next(forms))
                yield from _along(op, seed, axis, (_LONGEST,), Forms(), 4 * _WORK)
            elif number >= 4:
                yield from _along(op, seed, axis, _RAGGED[:4], Forms())


def _sums(op: OpInfo, seed: Seed) -> bool:
    return not traits.is_elementwise(op) and not seed.picks


def _axes(op: OpInfo, seed: Seed) -> list[Axis]:
    """To an elementwise op, all axes are one."""
    return seed.growth.axes[-1:] if traits.is_elementwise(op) else seed.growth.axes


def _along(
    op: OpInfo, seed: Seed, axis: Axis, lengths: tuple[int, ...], forms: Forms, work: int = _WORK
) -> Iterator[Grow]:
    """At the longest of these that can be afforded."""
    most = _LONGEST
    if traits.takes_matrices(op) or traits.is_quadratic(op):
        most = 129 if seed.growth.is_square(axis) else 4097
    if traits.slides(op) and _is_kernel(axis):
        yield seed, functools.partial(seed.growth.along, {axis: 16 + lengths[0] % 2}), forms
        return
    for length in reversed(lengths):
        if length <= most and seed.growth.fits(axis, length, work):
            yield seed, functools.partial(seed.growth.along, {axis: length}), forms
            return


def _is_kernel(axis: Axis) -> bool:
    """Work goes with its length times the image's. Channels are linked at dimension 0 or 1."""
    return axis.is_window or (
        len(axis.places) > 1 and all(place.dim is None or place.dim > 1 for place in axis.places)
    )


def _in_pairs(op: OpInfo, seed: Seed) -> Iterator[Grow]:
    """With many axes, none gets long when all grow at once."""
    growth = seed.growth
    for a, b in itertools.combinations(growth.axes[:5], 2):
        is_costly = traits.takes_matrices(op) or (
            traits.slides(op) and any(map(_is_kernel, (a, b)))
        )
        for length in () if a.places & b.places or is_costly else (129, 65, 33):
            if all(growth.fits(axis, length * length, _WORK // 4) for axis in (a, b)):
                yield seed, functools.partial(growth.along, {a: length + 2, b: length}), Forms()
                break


def _together(
    op: OpInfo, seed: Seed, work: int, forms: Forms, ragged: bool = True
) -> Iterator[Grow]:
    if side := seed.growth.side_for(work, 33 if traits.takes_matrices(op) else 1025):
        yield seed, functools.partial(seed.growth.together, side, ragged=ragged), forms
