"""torch's `op_db`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import set_rng_seed
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.testing._utils import wrapper_set_seed

from torch_mydev._kernels.schemas import tensors_in
from torch_mydev.conformance._judging.describing import describe_call
from torch_mydev.conformance._judging.moving import (
    LayOut,
    Mover,
    garbage,
    is_dense,
    is_inexact,
    layouts_for,
    with_gaps,
)
from torch_mydev.conformance._judging.outcomes import aliasing, gradients
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.tolerances import override_in
from torch_mydev.conformance._judging.trials import (
    Kind,
    Outcomes,
    Rules,
    compare,
    compare_non_contiguous,
)
from torch_mydev.conformance._suites import Entry
from torch_mydev.conformance._suites.errors import check_error, made_for_device
from torch_mydev.conformance._suites.op_freedoms import invariant_of
from torch_mydev.conformance._suites.op_samples import Samples, arguments, layouts_of, transformed

# On the CPU, in torch as it comes. Only their gradients are left out.
_BACKWARD_CRASHES = {"split_with_sizes@jagged"}

# Other ops may lay their results out as they like, unless they are given a memory format.
_PROMISE_STRIDES = {
    "as_strided",
    "contiguous",
    "empty_permuted",
    "empty_strided",
    "new_empty_strided",
}


def entries() -> dict[str, Entry]:
    found = {}
    for op in op_db:
        for suffix, samples in layouts_of(op).items():
            check = functools.partial(_check_op, op, samples, suffix)
            dtypes = op.supported_dtypes("cpu")
            if suffix in ("@jagged", "@nested"):  # The database makes these with randn.
                dtypes = list(filter(is_inexact, dtypes))
            found[op.full_name + suffix] = Entry(check, dtypes)
        if op.error_inputs_func is not None:
            found[f"{op.full_name}@errors"] = Entry(functools.partial(_check_errors, op))
    return found


def _check_op(op: OpInfo, make: Samples, suffix: str, run: Run, dtype: torch.dtype) -> None:
    override = override_in(op.decorators, run.device.type, dtype)
    rules = Rules(dtype, override, values_are_undefined=op.has_nondeterministic_output)
    differentiable = is_inexact(dtype) and dtype in op.supported_backward_dtypes("cpu")
    differentiable &= op.full_name + suffix not in _BACKWARD_CRASHES
    with _not_seeding_themselves():
        for sample in run.samples(_until_refused(run, make(dtype, differentiable)), _describe):
            _check_sample(op, sample, not suffix, rules, run)


def _check_sample(op: OpInfo, sample: SampleInput, dense: bool, rules: Rules, run: Run) -> None:
    plain = functools.partial(_call, op, sample, None)
    try:
        kind = compare(run, plain, rules)
    except Wrong:
        # The device may have made another of the choices that the op leaves to it.
        invariant = invariant_of(op, sample) if run.check == "values" else None
        if invariant is None:
            raise
        op = invariant
        plain = functools.partial(_call, op, sample, None)
        kind = compare(run, plain, rules)
        if kind == Kind.DECLARED:  # Nothing has shown the answer to be another right one.
            raise
    number = run.sample or 0
    # Judging a distribution takes dozens of calls.
    if kind in (Kind.REFUSED, Kind.DECLARED) or (kind == Kind.RANDOM and number % 5 != 0):
        return

    number += 2 * (kind == Kind.RANDOM)  # So that each choice below is taken in turn.
    constant = transformed(sample, torch.Tensor.detach)
    works_in_place = op.inplace_variant is not None and not sample.broadcasts_input
    in_place = functools.partial(_call_in_place, op, constant)
    for lay_out in _in_turn(layouts_for(arguments(sample)) if dense else [], number):
        strided = transformed(sample, lay_out)
        compare_non_contiguous(run, functools.partial(_call, op, strided, lay_out), plain, rules)
        if works_in_place:
            trial = functools.partial(_call_in_place, op, transformed(constant, lay_out))
            compare_non_contiguous(run, trial, in_place, rules, "in-place")
    if works_in_place:
        compare(run, in_place, rules, "in-place")
    for make_out in _in_turn(_OUT_KINDS if op.supports_out else [], number):
        if (out := _out_for(op, constant, make_out)) is not None:
            compare(run, functools.partial(_call_with_out, op, constant, out), rules, "out=")


def _in_turn(choices: list[LayOut], number: int) -> list[LayOut]:
    """All of them for an entry's first samples, and one each for the rest."""
    return choices if number < 2 or not choices else [choices[number % len(choices)]]


def _moved(op: OpInfo, sample: SampleInput, move: Mover) -> tuple[list[Any], dict[str, Any]]:
    first, args, kwargs = move(arguments(sample))
    if op.name == "tensor_split":  # A tensor of split points stays on the CPU, on every device.
        args = sample.args
    if op.is_factory_function:
        kwargs["device"] = move.device
    return [first, *args], kwargs


def _call(op: OpInfo, sample: SampleInput, lay_out: LayOut | None, move: Mover) -> Outcomes:
    args, kwargs = _moved(op, sample, move)
    inputs = move.copies_in((args, kwargs))
    results = op(*args, **kwargs)
    yield "values", results
    yield "inputs", inputs
    yield "aliasing", aliasing(results, inputs)
    memory_format = kwargs.get("memory_format") or torch.preserve_format
    if op.name in _PROMISE_STRIDES or memory_format != torch.preserve_format:
        yield "strides", [_strides_that_matter(t) for t in tensors_in(results) if is_dense(t)]
    if any(tensor.requires_grad for tensor in inputs):
        yield "gradients", gradients(sample.output_process_fn_grad(results), inputs, move, lay_out)


def _strides_that_matter(tensor: torch.Tensor) -> str:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return str([stride if size > 1 and tensor.numel() else "any" for size, stride in pairs])


def _call_in_place(op: OpInfo, sample: SampleInput, move: Mover) -> Outcomes:
    args, kwargs = _moved(op, sample, move)
    inputs = move.copies_in((args, kwargs))
    # A view sees the change only if the op wrote to the tensor's memory.
    views = [tensor.detach() for tensor in inputs[:1] if is_dense(tensor)]
    results = op.inplace_variant(*args, **kwargs)
    yield "values", results
    yield "inputs", inputs
    yield "aliasing", aliasing(results, views)


def _call_with_out(op: OpInfo, sample: SampleInput, prototype: Any, move: Mover) -> Outcomes:
    args, kwargs = _moved(op, sample, move)
    out = move(prototype)
    views = [tensor.detach() for tensor in tensors_in(out) if is_dense(tensor)]
    results = op(*args, **kwargs, out=out)
    yield "values", out
    yield "inputs", move.copies_in((args, kwargs))
    yield "gaps", [v.as_strided(v.shape, v.stride(), 0) for v in views if v.storage_offset()]
    yield "aliasing", aliasing(results, views)


_OUT_KINDS: list[LayOut] = [
    lambda result: garbage(result.shape, result.dtype),
    lambda result: with_gaps(garbage(result.shape, result.dtype)),
    lambda result: garbage((0,), result.dtype),  # The op must resize it.
]


def _out_for(op: OpInfo, sample: SampleInput, make_out: LayOut) -> Any:
    """Something to pass as `out`, or None if the results have no such form."""
    args, kwargs = _moved(op, sample, Mover(torch.device("cpu")))
    try:
        results = op(*args, **kwargs)
        outs = [make_out(t) if is_dense(t) else torch.zeros_like(t) for t in tensors_in(results)]
    except Exception:
        return None
    if isinstance(results, torch.Tensor):
        return outs[0]
    return tuple(outs) or None


def _check_errors(op: OpInfo, run: Run, dtype: None) -> None:
    set_rng_seed(0)
    # They are made for the device, since the database asks less of accelerators than of the CPU.
    errors = made_for_device(run, lambda: op.error_inputs_func(op, str(run.device)))
    for error in run.samples(errors, lambda error: _describe(error.sample_input)):
        given = arguments(error.sample_input)
        check_error(run, error, given, lambda first, args, kwargs: op(first, *args, **kwargs))


def _describe(sample: SampleInput) -> str:
    return describe_call(sample.input, *sample.args, **sample.kwargs)


def _until_refused(run: Run, samples: Iterator[SampleInput]) -> Iterator[SampleInput]:
    try:
        yield from samples
    except Exception as error:
        run.cpu_refused(error)


@contextlib.contextmanager
def _not_seeding_themselves() -> Iterator[None]:
    """The database wraps random ops in a function that fixes the seed, and so hides their draws.

    Entries hold that function itself, so it is its code that is swapped.
    """
    code = wrapper_set_seed.__code__
    wrapper_set_seed.__code__ = (lambda op, *args, **kwargs: op(*args, **kwargs)).__code__
    try:
        yield
    finally:
        wrapper_set_seed.__code__ = code
