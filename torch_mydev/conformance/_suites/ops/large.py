"""`op@large`: samples grown past the sizes at which kernels change their path."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.testing._internal.opinfo.core import OpInfo

from torch_mydev.conformance._inputs import layouts
from torch_mydev.conformance._inputs.axes import Axis
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.trees import leaves, rank_of, tensors_in
from torch_mydev.conformance._suites import main_dtype
from torch_mydev.conformance._suites.ops import traits, workloads
from torch_mydev.conformance._suites.ops.calls import OUT_KINDS, Forms, Layout, rules_for
from torch_mydev.conformance._suites.ops.seeds import Derived, Seed, judge_all, seeds_of

# Past a vector, a tile, a block, a grid and 2^16. Each leaves a tail, whatever the step.
_RAGGED = (17, 129, 1025, 4097, 16385, 65537)
_BETWEEN = (33, 257, 769, 2049)  # Some kernels serve only a band of sizes.
_ALIGNED = (64, 128, 4096, 65536)  # Others serve only sizes that leave no tail.
_PAST_A_GRID, _PAST_FLOAT32 = 2**20 + 1, 2**24 + 33
_WORK = 1 << 21
_WIDELY_USED = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64)
_PLAIN = Forms()
_FORMS = [
    Forms([Layout(layouts.transposed, of_others=False)]),
    Forms(in_place=True),
    Forms([Layout(layouts.channels_last)]),
    Forms(outs=OUT_KINDS[:1]),
    Forms([Layout(layouts.with_gaps)]),
    Forms([Layout(layouts.transposed, of_first=False)]),
]


class _Plan(NamedTuple):
    seed: Seed
    grow: Callable[[], Any]
    forms: Forms = Forms()
    has_gradient: bool = True


def dtypes_of(op: OpInfo) -> list[torch.dtype]:
    if traits.is_fixed(op) or traits.is_view(op):
        return []
    return [*op.supported_dtypes("cpu"), *[torch.bool] * (op.name == "cumsum")]


def quick_dtypes_of(op: OpInfo) -> list[torch.dtype]:
    """Long sums fail in half precision."""
    return (
        [] if traits.takes_matrices(op) else [torch.float16, *[torch.bfloat16] * traits.counts(op)]
    )


def check(op: OpInfo, run: Run, dtype: torch.dtype) -> None:
    # A mean over 2^16 elements has gradients that all lie under torch's absolute tolerance.
    rules = rules_for(op, run, dtype, least_share=1 if traits.is_elementwise(op) else 1e-2)

    # Its half-precision convolutions overrun a buffer on tall volumes, and hang on long kernels.
    avoids_onednn = "conv" in op.name and dtype.itemsize == 2

    def make(plan: _Plan) -> Derived:
        sample = plan.seed.cast(plan.grow(), dtype, gradients=plan.has_gradient)
        forms = plan.forms._replace(is_guarded=True, avoids_onednn=avoids_onednn)
        return Derived(sample, rules, forms)

    plans = _plans(op, seeds_of(op, dtype), dtype, run.quick)
    judge_all(op, (functools.partial(make, plan) for plan in plans), run)


def _plans(op: OpInfo, seeds: list[Seed], dtype: torch.dtype, quick: bool) -> Iterator[_Plan]:
    """A quick run stops early, so a sample has the same number in every run."""
    if not seeds:
        return
    first, is_main = seeds[0], dtype == main_dtype(op.supported_dtypes("cpu"))
    is_elementwise = traits.is_elementwise(op)
    for number, make in enumerate(workloads.of(op) if first.dtype == torch.float32 else ()):
        yield _Plan(first, make, _FORMS[2] if number % 2 else _PLAIN)
    yield from _together(first, _WORK // 8, _FORMS[0])
    # Another dtype has faults of its own mostly where values are summed.
    if quick and not is_main and (is_elementwise or first.picks or first.is_composite):
        return
    # Terms of one sign show a backward that sums in half precision.
    in_half = Forms(summed=dtype.itemsize == 2)
    # A fault that starts at some size mostly stays, so the longest come first.
    for axis in _axes(first):
        yield from _along(first, axis, _RAGGED, _FORMS[1] if is_elementwise else in_half)
    if (quick and first.is_composite) or (not is_main and dtype not in _WIDELY_USED):
        return
    others = seeds[1 : 2 if is_elementwise else 5]
    if 1 not in map(_rank, seeds[:5]):
        others += [seed for seed in seeds[5:] if _rank(seed) == 1][:1]
    for seed in others[:1]:
        yield from _with_other_options(seed, first)
    if quick and not is_main:
        return
    yield from _last_two(first, 64, 64)
    yield from _last_two(first, 131, 129)
    yield from _long_list(first)
    if traits.multiplies_matrices(op):
        yield from _long_and_wide(first)
    for seed in others[1:]:
        yield from _with_other_options(seed, first)
    if not quick:
        yield from _at_other_sizes(seeds[: 2 if is_elementwise else 3])
    if not quick and is_main:
        yield from _in_depth(seeds[:3] if is_elementwise else seeds)


def _with_other_options(seed: Seed, first: Seed) -> Iterator[_Plan]:
    # Another rank of images is another kernel, with a grid of its own for batch and channels.
    has_own_grid = traits.takes_images(seed.op) and len(_axes(seed)) != len(_axes(first))
    has_own_grid |= _rank(seed) == 1 != _rank(first)
    axes = _axes(seed)
    for number, axis in enumerate(axes[:4] + axes[4:][-1:]):
        lengths = _RAGGED if has_own_grid and number < 2 else _RAGGED[:4]
        yield from _along(seed, axis, lengths, Forms(summed=axis.has_integer))
    yield from _last_two(seed, 131, 129)


def _at_other_sizes(seeds: list[Seed]) -> Iterator[_Plan]:
    forms = itertools.cycle(_FORMS)
    yield from _together(seeds[0], _WORK // 8, next(forms), ragged=False)
    for axis in _axes(seeds[0]):
        for length in (_RAGGED[1], _ALIGNED[0], _BETWEEN[2]):
            yield from _along(seeds[0], axis, (length,), next(forms))
    for seed in seeds[1:]:
        yield from _together(seed, _WORK // 8, next(forms))
    if not traits.multiplies_matrices(seeds[0].op):
        yield from _long_and_wide(seeds[0])


def _in_depth(seeds: list[Seed]) -> Iterator[_Plan]:
    forms = itertools.cycle(_FORMS[::-1])
    first = seeds[0]
    yield from _together(first, _WORK, next(forms))
    for axis in _axes(first):
        for length in (_RAGGED[0], *_BETWEEN[:2], _BETWEEN[3], *_ALIGNED[1:]):
            yield from _along(first, axis, (length,), next(forms))
        yield from _along(first, axis, (2**17 + 1, _PAST_A_GRID), work=4 * _WORK)
    yield from _in_pairs(first)
    yield from _long_and_thin(first)
    for seed in seeds[:4]:
        yield from _last_two(seed, _ALIGNED[1], _ALIGNED[1])
    for number, seed in enumerate(seeds[1:], 1):
        has_new_rank = _rank(seed) not in map(_rank, seeds[:number])
        if has_new_rank:
            yield from _long_and_thin(seed)
        if number >= 3:
            yield from _together(seed, _WORK // 8, next(forms))
        yield from _last_two(seed, 259, 257)
        for axis in _axes(seed) if number < 12 or has_new_rank else ():
            is_long = number < 3 or has_new_rank
            is_long |= axis in _axes(seed)[:2] and traits.takes_images(seed.op)
            yield from _along(seed, axis, _RAGGED if is_long else _RAGGED[:4], next(forms))
    yield from _past_float32(seeds)


def _axes(seed: Seed) -> list[Axis]:
    """To an elementwise op, all axes are one."""
    return seed.growth.axes[-1:] if traits.is_elementwise(seed.op) else seed.growth.axes


def _along(
    seed: Seed, axis: Axis, lengths: tuple[int, ...], forms: Forms = _PLAIN, work: int = _WORK
) -> Iterator[_Plan]:
    """At the longest of these that can be afforded."""
    for length in reversed(lengths):
        most = _longest(seed, axis)
        if _is_kernel(seed, axis):
            length = min(length, most)
        if length <= most and (_is_kernel(seed, axis) or seed.growth.fits(axis, length, work)):
            yield _Plan(seed, functools.partial(seed.growth.along, {axis: length}), forms)
            return


def _longest(seed: Seed, axis: Axis) -> int:
    """Where one kernel works more than its results show."""
    if _is_kernel(seed, axis):
        return 257 if len(axis.places) == 2 else 17
    if "conv_transpose" in seed.op.name and all(p.leaf and (p.dim or 0) > 1 for p in axis.places):
        return _BETWEEN[1]  # Its kernel, which may outgrow the image.
    if traits.takes_matrices(seed.op) and all(place.dim == 0 for place in axis.places):
        return _RAGGED[-1] if seed.tree[0].dim() > 2 else _RAGGED[3]
    if traits.takes_matrices(seed.op) or traits.is_quadratic(seed.op):
        return _RAGGED[1 if seed.growth.is_square(axis) else 3]
    return _RAGGED[3] if axis.has_integer and traits.takes_images(seed.op) else _PAST_FLOAT32


def _is_kernel(seed: Seed, axis: Axis) -> bool:
    """Of a convolution or a pool, with its image. Channels are linked at dimension 0 or 1."""
    is_spatial = all(place.dim is None or place.dim > 1 for place in axis.places)
    is_spatial |= any(place.leaf == 1 and (place.dim or 0) > 1 for place in axis.places)
    return traits.slides(seed.op) and len(axis.places) > 1 and (axis.is_window or is_spatial)


def _together(seed: Seed, work: int, forms: Forms, ragged: bool = True) -> Iterator[_Plan]:
    if side := seed.growth.side_for(work, 33 if traits.takes_matrices(seed.op) else 1025):
        yield _Plan(seed, functools.partial(seed.growth.together, side, ragged=ragged), forms)


def _free_axes(seed: Seed) -> list[Axis]:
    """Those that can grow beside each other."""
    found: list[Axis] = []
    for axis in [] if traits.takes_matrices(seed.op) else _axes(seed):
        if not _is_kernel(seed, axis) and not any(axis.places & other.places for other in found):
            found.append(axis)
    return found


def _last_two(seed: Seed, rows: int, columns: int) -> Iterator[_Plan]:
    """Some kernels are for tiles, some only for squares, or for keys as wide as the values."""
    axes = _free_axes(seed)
    axes = [axis for axis in axes if not axis.has_integer or not tensors_in(seed.tree)]
    if rows == columns and axes:
        axes = [axis for axis in axes if axis.size == axes[-1].size]
    if len(axes) > 1 and seed.growth.fits(
        axes[-1], columns, 32 * rows * columns, ((axes[-2], rows),)
    ):
        yield _Plan(seed, functools.partial(seed.growth.along, {axes[-1]: columns, axes[-2]: rows}))


def _long_list(seed: Seed) -> Iterator[_Plan]:
    """A kernel takes only so many addresses at once."""
    tensors, args, kwargs = seed.tree
    if traits.joins(seed.op):
        many = [tensors[n % len(tensors)].detach().roll(n) for n in range(131)]
        yield _Plan(seed, lambda: (many, args, kwargs))


def _in_pairs(seed: Seed) -> Iterator[_Plan]:
    """With many axes, none gets long when all grow at once."""
    axes = _free_axes(seed)[:5]
    for a, b in itertools.combinations(axes if len(axes) > 2 else [], 2):
        for length in (257, 129, 33):
            if seed.growth.fits(a, length, _WORK // 2, ((b, length),)):
                yield _Plan(seed, functools.partial(seed.growth.along, {a: length + 2, b: length}))
                break


def _long_and_thin(seed: Seed) -> Iterator[_Plan]:
    """A kernel for columns or for single pixels is chosen when all but two sizes are 1."""
    for long, short in itertools.permutations(_free_axes(seed)[:4], 2):
        if seed.growth.fits(long, _RAGGED[2], _WORK // 8, ((short, 3),)):
            yield _Plan(seed, functools.partial(seed.growth.alone, {long: _RAGGED[2], short: 3}))


def _rank(seed: Seed) -> int:
    return rank_of(seed.tree)


def _long_and_wide(seed: Seed) -> Iterator[_Plan]:
    """A kernel that works in tiles is chosen only if the other axes fill one."""
    axes = [] if seed.picks or traits.slides(seed.op) else _free_axes(seed)[-3:]
    for axis in axes if len(axes) > 1 else []:
        beside = tuple((other, _RAGGED[0]) for other in axes if other != axis)
        for length in (32769, 4097):
            if length <= _longest(seed, axis) and seed.growth.fits(axis, length, 2 * _WORK, beside):
                lengths = {axis: length, **dict(beside)}
                yield _Plan(seed, functools.partial(seed.growth.along, lengths), has_gradient=False)
                break


def _past_float32(seeds: list[Seed]) -> Iterator[_Plan]:
    """An index or a count that is kept in float32 is exact up to 2^24."""
    seed = next((seed for seed in seeds if seed.growth.axes), None)
    if seed is None or not traits.counts(seed.op):
        return
    if seed.op.name == "topk":  # With its k, the other axes would take gigabytes.
        yield _Plan(seed, lambda: (torch.arange(0.0, _PAST_FLOAT32), (5,), {}), has_gradient=False)
        return
    along_first = next((s for s in seeds if len(s.growth.axes) > 1 and _names_dim_0(s)), seed)
    for one, place in ((seed, 0), (along_first, -1)):
        many = functools.partial(one.growth.along, {one.growth.axes[place]: 2**23 + 1})
        yield _Plan(one, many, has_gradient=False)
    *others, last = seed.growth.axes
    lengths = {last: _PAST_FLOAT32} | dict.fromkeys(others, 1)
    yield _Plan(seed, functools.partial(seed.growth.along, lengths), has_gradient=False)


def _names_dim_0(seed: Seed) -> bool:
    return any(type(leaf) is int and leaf == 0 for leaf in leaves(seed.tree))
