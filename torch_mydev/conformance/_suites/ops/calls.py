"""The ways to call an entry of `op_db` with one sample: plainly, strided, in place, with `out=`."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.testing._utils import wrapper_set_seed

from torch_mydev.conformance._inputs.layouts import (
    at_offset,
    garbage,
    guarded,
    one_for_all,
    transposed,
    with_gaps,
)
from torch_mydev.conformance._judging.moving import LayOut, Mover, OnCpu, is_dense
from torch_mydev.conformance._judging.outcomes import aliasing, gradients
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run, Subject, Wrong
from torch_mydev.conformance._judging.tolerances import override_in
from torch_mydev.conformance._judging.trees import tensors_in, with_tensors
from torch_mydev.conformance._judging.trials import (
    Kind,
    Outcomes,
    compare,
    compare_non_contiguous,
    without_onednn,
)
from torch_mydev.conformance._suites.ops import traits
from torch_mydev.conformance._suites.ops.freedoms import invariant_of, is_defined
from torch_mydev.conformance._suites.ops.samples import (
    Arguments,
    arguments,
    describe,
    like,
    transformed,
)

OUT_KINDS: list[LayOut] = [
    lambda result: garbage(result.shape, result.dtype),
    lambda result: with_gaps(garbage(result.shape, result.dtype)),
    lambda result: garbage((0,), result.dtype),  # The op must resize it.
]
STRIDED_OUT_KINDS: list[LayOut] = [
    lambda result: at_offset(garbage(result.shape, result.dtype)),
    lambda result: at_offset(transposed(garbage(result.shape, result.dtype))),
]


class Layout(NamedTuple):
    lay_out: LayOut
    of_first: bool = True
    of_others: bool = True  # And of the gradient that comes in.

    def __call__(self, sample: SampleInput) -> SampleInput:
        chosen = itertools.chain([self.of_first], itertools.repeat(self.of_others))
        return transformed(sample, lambda t: self.lay_out(t) if next(chosen) else t)


class Forms(NamedTuple):
    """Those that are judged beside the plain call."""

    layouts: Sequence[Layout] = ()
    in_place: bool = False  # Plainly, and in each of the layouts.
    outs: Sequence[LayOut] = ()
    also_if_random: bool = False
    summed: bool = False  # With the gradient that a sum of its results hands back.
    is_guarded: bool = False  # Whether each tensor is followed by values that must not be read.
    avoids_onednn: bool = False


def rules_for(op: OpInfo, run: Run, dtype: torch.dtype, **others: Any) -> Rules:
    return Rules(
        dtype,
        override_in(op.decorators, run.device.type, dtype),
        values_are_undefined=op.has_nondeterministic_output,
        is_exact=traits.is_exact(op),
        sums=traits.sums(op),
        **others,
    )


def judge(op: OpInfo, sample: SampleInput, rules: Rules, forms: Forms, run: Run) -> object:
    """Returns the Kind of the plain call."""

    def check(tree: Arguments, forms: Forms = forms) -> Kind:
        with (
            not_seeding_themselves(),
            without_onednn() if forms.avoids_onednn else contextlib.nullcontext(),
        ):
            return _check_sample(op, like(sample, tree), rules, forms, run)

    def is_free(tensor: torch.Tensor) -> bool:
        is_value = tensor.is_floating_point() or tensor.dtype == rules.dtype != torch.int64
        return traits.is_elementwise(op) or (is_value and not traits.takes_matrices(op))

    def describe_tree(tree: Arguments) -> str:
        return describe(like(sample, tree))

    call = functools.partial(call_on_cpu, op)
    unguarded = functools.partial(check, forms=forms._replace(is_guarded=False))
    plainer = unguarded if forms.is_guarded else None
    return run.judge(Subject(arguments(sample), check, describe_tree, call, is_free, plainer))


def call_on_cpu(op: OpInfo, tree: Arguments) -> Any:
    """Raises also where the CPU gives a result that other devices need not."""
    sample = SampleInput(tree[0], args=tree[1], kwargs=tree[2])
    if not is_defined(op, sample):
        raise ValueError("its result is not defined")
    args, kwargs = moved(op, sample, Mover(torch.device("cpu")))
    with not_seeding_themselves():
        return op(*args, **kwargs)


def _check_sample(op: OpInfo, sample: SampleInput, rules: Rules, forms: Forms, run: Run) -> Kind:
    try:
        return _check_forms(op, sample, rules, forms, run)
    except Wrong as fault:
        # The device may have made another of the choices that the op leaves to it.
        invariant = invariant_of(op, sample, outcome := run.outcome)
        if invariant is None:
            raise
        kind = _check_forms(invariant, sample, rules, forms, run)
        if kind == Kind.DECLARED:  # Nothing has shown the answer to be another right one.
            raise fault from None
        if forms.outs and op.supports_out:
            with_out = invariant_of(_through_out(op), sample, outcome) or invariant
            trial = functools.partial(
                _call, with_out, transformed(sample, torch.Tensor.detach), None
            )
            compare(run, trial, rules, "out=")
        return kind


def _through_out(op: OpInfo) -> OpInfo:
    def call(*args: Any, **kwargs: Any) -> Any:
        out = with_tensors(lambda result: result.fill_(1), op(*args, **kwargs))
        out = out if isinstance(out, torch.Tensor) else tuple(out)
        op(*args, **kwargs, out=out)
        return out

    changed: Any = copy.copy(op)
    changed.op = call
    return cast(OpInfo, changed)


def _check_forms(op: OpInfo, sample: SampleInput, rules: Rules, forms: Forms, run: Run) -> Kind:
    sample = transformed(sample, guarded) if forms.is_guarded else sample
    plain = functools.partial(_call, op, sample, None)
    kind = compare(run, plain, rules)
    if kind in (Kind.REFUSED, Kind.DECLARED) or (kind == Kind.RANDOM and not forms.also_if_random):
        return kind

    constant = transformed(sample, torch.Tensor.detach)
    in_place = None
    if forms.in_place and op.inplace_variant is not None and not sample.broadcasts_input:
        in_place = functools.partial(_call_in_place, op, constant)
    most = 1 if kind == Kind.RANDOM else None
    for layout in forms.layouts[:most]:
        of_gradient = layout.lay_out if layout.of_others else None
        trial = functools.partial(_call, op, layout(sample), of_gradient)
        compare_non_contiguous(run, trial, plain, rules)
        if in_place and not _overlaps_itself((strided := layout(constant)).input):
            trial = functools.partial(_call_in_place, op, strided)
            compare_non_contiguous(run, trial, in_place, rules, "in-place")
    if (
        forms.summed
        and kind != Kind.RANDOM
        and any(t.requires_grad for t in tensors_in(arguments(sample)))
    ):
        trial = functools.partial(_call, op, sample, one_for_all)
        compare(run, trial, dataclasses.replace(rules, has_equal_weights=True), "zero strides")
    if in_place:
        compare(run, in_place, rules, "in-place")
    for make_out in forms.outs[-(most or 0) :] if op.supports_out else []:
        if (out := _out_for(op, constant, make_out)) is not None:
            trial = functools.partial(_call_with_out, op, constant, out)
            dense = functools.partial(_call_with_dense_out, op, constant)
            compare_non_contiguous(run, trial, dense, rules, "out=", only_if_misread=True)
    return kind


def _overlaps_itself(value: Any) -> bool:
    return any(is_dense(t) and 0 in t.stride() for t in tensors_in(value))


def moved(op: OpInfo, sample: SampleInput, move: Mover) -> tuple[list[Any], dict[str, Any]]:
    args = sample.args
    if op.name == "tensor_split":  # A tensor of split points stays on the CPU, on every device.
        args = tuple(OnCpu(arg) if isinstance(arg, torch.Tensor) else arg for arg in args)
    first, args, kwargs = move((sample.input, args, sample.kwargs))
    if op.is_factory_function:
        kwargs["device"] = move.device
    return [first, *args], kwargs


def _call(op: OpInfo, sample: SampleInput, lay_out: LayOut | None, move: Mover) -> Outcomes:
    args, kwargs = moved(op, sample, move)
    inputs = move.copies_in((args, kwargs))
    results = op(*args, **kwargs)
    yield "values", results
    yield "inputs", inputs
    yield "aliasing", aliasing(results, inputs)
    memory_format = kwargs.get("memory_format") or torch.preserve_format
    if op.name in traits.PROMISE_STRIDES or memory_format != torch.preserve_format:
        yield "strides", [_strides_that_matter(t) for t in tensors_in(results) if is_dense(t)]
    if any(tensor.requires_grad for tensor in inputs):
        yield "gradients", gradients(sample.output_process_fn_grad(results), inputs, move, lay_out)


def _strides_that_matter(tensor: torch.Tensor) -> str:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return str([stride if size > 1 and tensor.numel() else "any" for size, stride in pairs])


def _call_in_place(op: OpInfo, sample: SampleInput, move: Mover) -> Outcomes:
    args, kwargs = moved(op, sample, move)
    inputs = move.copies_in((args, kwargs))
    # A view sees the change only if the op wrote to the tensor's memory.
    views = [tensor.detach() for tensor in inputs[:1] if is_dense(tensor)]
    results = op.inplace_variant(*args, **kwargs)
    yield "values", results
    yield "inputs", inputs
    yield "aliasing", aliasing(results, views)
    yield "gaps", _neighbours(views)


def _call_with_out(op: OpInfo, sample: SampleInput, prototype: Any, move: Mover) -> Outcomes:
    args, kwargs = moved(op, sample, move)
    out = move(prototype)
    views = [tensor.detach() for tensor in tensors_in(out) if is_dense(tensor)]
    results = op(*args, **kwargs, out=out)
    yield "values", out
    yield "inputs", move.copies_in((args, kwargs))
    yield "gaps", _neighbours(views)
    yield "aliasing", aliasing(results, views)


def _call_with_dense_out(op: OpInfo, sample: SampleInput, move: Mover) -> Outcomes:
    yield from _call_with_out(op, sample, _out_for(op, sample, OUT_KINDS[0]), move)


def _neighbours(views: list[torch.Tensor]) -> list[torch.Tensor]:
    """The whole storage of those that lie in a larger one."""
    return [
        view.as_strided((view.untyped_storage().nbytes() // view.itemsize,), (1,), 0)
        for view in views
        if view.storage_offset()
    ]


def _out_for(op: OpInfo, sample: SampleInput, make_out: LayOut) -> Any:
    """Something to pass as `out`, or None if the results have no such form."""
    args, kwargs = moved(op, sample, Mover(torch.device("cpu")))
    try:
        results = op(*args, **kwargs)
        outs = [make_out(t) if is_dense(t) else torch.zeros_like(t) for t in tensors_in(results)]
    except Exception:
        return None
    if isinstance(results, torch.Tensor):
        return outs[0]
    return tuple(outs) or None


@contextlib.contextmanager
def not_seeding_themselves() -> Iterator[None]:
    """The database wraps random ops in a function that fixes the seed, and so hides their draws.

    Entries hold that function itself, so it is its code that is swapped.
    """
    code = wrapper_set_seed.__code__
    wrapper_set_seed.__code__ = (lambda op, *args, **kwargs: op(*args, **kwargs)).__code__
    try:
        yield
    finally:
        wrapper_set_seed.__code__ = code
