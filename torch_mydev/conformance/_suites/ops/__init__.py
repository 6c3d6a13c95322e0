"""torch's `op_db`: its own samples, and others that are derived from them."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import set_rng_seed
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from torch_mydev.conformance._inputs.layouts import layouts_for
from torch_mydev.conformance._judging.moving import is_inexact
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites import Entry, main_dtype, with_two_quick_dtypes
from torch_mydev.conformance._suites.errors import check_error, made_for_device
from torch_mydev.conformance._suites.ops import extreme, huge, large, strided
from torch_mydev.conformance._suites.ops.calls import OUT_KINDS, Forms, Layout, judge, rules_for
from torch_mydev.conformance._suites.ops.samples import Samples, arguments, describe, layouts_of

# On the CPU, in torch as it comes. Only their gradients are left out.
_BACKWARD_CRASHES = {"split_with_sizes@jagged"}
_DERIVED = {"@large": large, "@extreme": extreme, "@layouts": strided, "@huge": huge}


def entries() -> dict[str, Entry]:
    found = {}
    for op in op_db:
        for suffix, samples in layouts_of(op).items():
            dtypes = op.supported_dtypes("cpu")
            if suffix in ("@jagged", "@nested"):  # The database makes these with randn.
                dtypes = list(filter(is_inexact, dtypes))
            check = functools.partial(_check_op, op, samples, suffix)
            found[op.full_name + suffix] = with_two_quick_dtypes(op.full_name, check, dtypes)
            if suffix and torch.float32 in dtypes:  # Other layouts than dense are slower.
                found[op.full_name + suffix] = Entry(check, dtypes, [torch.float32])
        if op.error_inputs_func is not None:
            found[f"{op.full_name}@errors"] = Entry(functools.partial(_check_errors, op))
        for suffix, kind in _DERIVED.items():
            if dtypes := kind.dtypes_of(op):
                quick = [main_dtype(dtypes), *kind.quick_dtypes_of(op)]
                check = functools.partial(kind.check, op)
                found[op.full_name + suffix] = Entry(check, dtypes, [] if _is_thin(op) else quick)
    return found | huge.dense_entries()


def _is_thin(op: OpInfo) -> bool:
    """Whether it is a thin layer over other entries, which a quick run leaves at that."""
    is_copy = op.name.endswith("_copy") and op.name != "index_copy"
    is_fft = op.name.startswith("fft.") and op.name.endswith(("2", "hfft", "hfftn", "shift"))
    return is_copy or is_fft or op.name.startswith(("masked.", "signal.", "__r"))


def _check_op(op: OpInfo, make: Samples, suffix: str, run: Run, dtype: torch.dtype) -> None:
    rules = rules_for(op, run, dtype)
    differentiable = is_inexact(dtype) and dtype in op.supported_backward_dtypes("cpu")
    differentiable &= op.full_name + suffix not in _BACKWARD_CRASHES
    samples = _until_refused(run, make(dtype, differentiable))
    for sample in run.samples(samples, describe, are_slow=bool(suffix)):
        number = run.sample or 0
        layouts = [] if suffix else list(map(Layout, layouts_for(arguments(sample))))
        # Judging a distribution takes dozens of calls.
        also_if_random = not run.quick and number % 5 == 0
        forms = Forms(_in_turn(layouts, number), True, _in_turn(OUT_KINDS, number), also_if_random)
        judge(op, sample, rules, forms, run)


def _in_turn(choices: list[Any], number: int) -> list[Any]:
    """All of them for an entry's first samples, and one each for the rest."""
    return choices if number < 2 or not choices else [choices[number % len(choices)]]


def _check_errors(op: OpInfo, run: Run, dtype: None) -> None:
    set_rng_seed(0)
    # They are made for the device, since the database asks less of accelerators than of the CPU.
    errors = made_for_device(run, lambda: op.error_inputs_func(op, str(run.device)))
    for error in run.samples(errors, lambda error: describe(error.sample_input)):
        given = arguments(error.sample_input)
        check_error(run, error, given, lambda first, args, kwargs: op(first, *args, **kwargs))


def _until_refused(run: Run, samples: Iterator[SampleInput]) -> Iterator[SampleInput]:
    try:
        yield from samples
    except Exception as error:
        run.cpu_refused(error)
