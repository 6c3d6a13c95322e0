"""The samples of an entry from which others are derived.

They are made in one dtype for all of its kind, and cast last. So the search for their axes is made
once, and an int64 tensor is known to hold indices, since the values are int16.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from torch_mydev.conformance._inputs.filling import Filler
from torch_mydev.conformance._inputs.growing import Growth
from torch_mydev.conformance._judging.moving import is_dense, is_inexact
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.trees import mapped, tensors_in
from torch_mydev.conformance._judging.trials import Kind
from torch_mydev.conformance._suites.ops import traits
from torch_mydev.conformance._suites.ops.calls import Forms, call_on_cpu, judge
from torch_mydev.conformance._suites.ops.freedoms import is_defined
from torch_mydev.conformance._suites.ops.picking import picked
from torch_mydev.conformance._suites.ops.samples import (
    Arguments,
    arguments,
    describe,
    like,
)

_BY_NAME = {op.full_name: op for op in op_db}
_MOST_RANDOM = {True: 1, False: 3}  # Samples of a case, by whether the run is quick.
_MODERATE_WORK = 1 << 15


class Seed:
    def __init__(self, op: OpInfo, sample: SampleInput, dtype: torch.dtype) -> None:
        self.op, self.sample, self.dtype = op, sample, dtype
        self.tree: Arguments = mapped(
            lambda leaf: tuple(leaf) if isinstance(leaf, torch.Size) else leaf, arguments(sample)
        )
        self.growth = Growth(
            self.tree,
            functools.partial(call_on_cpu, op),
            Filler(traits.fill_of(op), dtype),
            with_integers=not traits.is_elementwise(op) and op.name != "histogramdd",
        )

    @functools.cached_property
    def moderate(self) -> Arguments:
        """With several rows that are longer than a vector, if it can grow."""
        return self.growth.together(self.side) if self.side else self.tree

    @functools.cached_property
    def side(self) -> int | None:
        return self.growth.side_for(_MODERATE_WORK, 17 if traits.takes_matrices(self.op) else 65)

    @property
    def is_composite(self) -> bool:
        """Then other entries test its kernels, and a quick run spends less on it."""
        return self.growth.kernels > 3 and "attention" not in self.op.name

    @functools.cached_property
    def picks(self) -> bool:
        """Whether the op only moves and compares values, as `max` and `gather` do."""
        try:
            results = tensors_in(call_on_cpu(self.op, self.moderate))
        except Exception:
            return False
        given = [t.detach().flatten() for t in tensors_in(self.moderate) if self.holds_values(t)]
        known = torch.cat([*given, torch.zeros(1, dtype=self.dtype)])
        values = [
            t.detach().flatten()[:500] for t in results if self.holds_values(t) and is_dense(t)
        ]
        return not known.is_complex() and all(
            bool((torch.isin(t.float(), known.float()) | ~t.isfinite()).all()) for t in values
        )

    def holds_values(self, tensor: torch.Tensor) -> bool:
        return tensor.dtype == self.dtype

    def cast(self, tree: Arguments, dtype: torch.dtype, *, gradients: bool = True) -> SampleInput:
        gradients = gradients and dtype in self.op.supported_backward_dtypes("cpu")

        def convert(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return dtype if value is self.dtype else value
            made = value.detach()
            if self.holds_values(value) and dtype != self.dtype:
                made = (made if dtype.is_signed else made.abs()).to(dtype)
            elif self.op.name == "cov" and made.is_floating_point() and dtype == torch.complex128:
                made = made.double()  # Or its weights would be summed less exactly than is asked.
            return made.requires_grad_(value.requires_grad and gradients)

        return like(self.sample, mapped(convert, tree))


class Derived(NamedTuple):
    sample: SampleInput
    rules: Rules
    forms: Forms = Forms()


Maker = Callable[[], Derived]


def seeds_of(op: OpInfo, dtype: torch.dtype) -> list[Seed]:
    kind = torch.complex64 if dtype.is_complex else torch.float32
    if not is_inexact(dtype):
        kind = torch.bool if dtype == torch.bool else torch.int16
    return _seeds(op.full_name, kind if kind in op.supported_dtypes("cpu") else dtype)


def judge_all(op: OpInfo, makers: Iterator[Maker], run: Run) -> None:
    random = 0
    run.why_nothing_compared = "no sample can be derived from its own"
    for sample, rules, forms in run.derived(makers, lambda made: describe(made.sample)):
        if is_defined(op, sample):
            kind = judge(op, sample, rules, forms, run)
            random += kind == Kind.RANDOM and (forms.also_if_random or not forms.outs)
        if random == _MOST_RANDOM[run.quick]:
            return  # Judging a distribution takes dozens of calls.


@functools.lru_cache(maxsize=4)
def _seeds(name: str, dtype: torch.dtype) -> list[Seed]:
    op = _BY_NAME[name]
    return [Seed(op, sample, dtype) for sample in picked(op, dtype)]
