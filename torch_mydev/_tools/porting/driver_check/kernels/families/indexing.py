"""Gathers and scatters."""

import math
from functools import partial

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import Case, Draw, Output, Shape
from torch_mydev._tools.porting.driver_check.kernels.entry import Cases

# The shape of the indices, and the lengths that they index.
_SMALL = [((5, 7), (9,)), ((), (4,)), ((1,), (1,)), ((67,), (3, 5)), ((3, 1, 4), (2, 3, 2))]
_SMALL += [((2, 1, 3, 2, 2, 2), (3, 2))]
_LARGE = [((70_001,), (3,)), ((3,), (70_001,))]
# Then `wraps` and one bad index. The last is in range if it is cut to 32 bits.
_BAD = [(0, 5), (0, -1), (1, 5), (1, -6), (1, 2**32)]
_OUT_OF_RANGE = [((3, 7), (4, 5)[i % 2 :], bad) for i, bad in enumerate(_BAD)]

_Bad = tuple[int, int] | None


def _indices(d: Draw, shape: Shape, lengths: Shape, bad: _Bad) -> tuple[list[Tensor], int]:
    wraps = bad[0] if bad else d.pick(0, 1)
    values = [d.whole(shape, -length * wraps, length) for length in lengths]
    if bad:
        values[-1].view(-1)[d.pick(0, -1, 10)] = bad[1]
    return [(d.lay_out if bad else d.input)(each, torch.int64) for each in values], wraps


def _where(shape: Shape, indices: list[Tensor], lengths: Shape) -> tuple[Tensor, ...]:
    rows = torch.meshgrid([torch.arange(n) for n in shape], indexing="ij") if shape else ()
    return (*rows, *(index % length for index, length in zip(indices, lengths, strict=True)))


def _gather(d: Draw, shape: Shape, lengths: Shape, bad: _Bad = None) -> Case:
    indices, wraps = _indices(d, shape, lengths, bad)
    own = [size if d.pick(True, False) else 1 for size in shape]  # An embedding has strides of 0.
    source = d.input(d.any_values([*own, *lengths])).expand(*shape, *lengths)
    output = d.exactly(source[_where(shape, indices, lengths)])
    if bad:
        output.want = None
    return Case([source, *indices], [output], [wraps], bad is not None)


def _scatter(adds: bool, d: Draw, shape: Shape, lengths: Shape, bad: _Bad = None) -> Case:
    indices, wraps = _indices(d, shape, lengths, bad)
    own = [size if d.pick(True, False) else 1 for size in shape]
    whole, count = [*shape, *lengths], math.prod([*own, *lengths])
    # Which element of the target each of its places is, and each value goes to.
    elements = torch.arange(count).view(*own, *lengths).expand(whole)
    goes_to = elements[_where(shape, indices, lengths)].flatten()
    values, old = _scattered(d, adds, shape), _scattered(d, adds, [count])
    if adds and d.dtype.is_floating_point and len(goes_to) > 1000:
        values = d.sprinkle(values * 0, [-0.25, 0.25], 0.02)
    values = d.input(values)
    target, flat = d.lay_out(old.view(*own, *lengths)).expand(whole), values.flatten()

    def want(got: Tensor) -> Tensor:
        found = torch.empty_like(old).index_put_((elements.flatten(),), got.flatten())
        if bad:  # Only the valid indices may have been used.
            is_valid = (indices[-1] != bad[1]).flatten()
            return old.index_put((goes_to[is_valid],), found[goes_to[is_valid]])[elements]
        if adds:
            wide = torch.float64 if flat.is_floating_point() else flat.dtype
            return old.to(wide).index_add(0, goes_to, flat.to(wide))[elements]
        stayed = found[goes_to] == flat
        return old.index_put((goes_to,), flat).index_put((goes_to[stayed],), flat[stayed])[elements]

    return Case([values, *indices], [Output(target, want)], [wraps], bad is not None)


def _scattered(d: Draw, adds: bool, shape: Shape) -> Tensor:
    """Floats are quarters, whose sums are exact in any order, even if each is rounded."""
    if not adds:
        return d.any_values(shape)
    if d.dtype.is_floating_point:
        return (d.whole(shape, -6, 7) / 4).to(d.dtype)
    return d.whole(shape, -(2**54), 2**54)


GATHER = Cases(_gather, _SMALL, _LARGE, _OUT_OF_RANGE)
SCATTER = Cases(partial(_scatter, False), _SMALL, _LARGE, _OUT_OF_RANGE)
SCATTER_ADD = Cases(partial(_scatter, True), _SMALL, _LARGE, _OUT_OF_RANGE)
