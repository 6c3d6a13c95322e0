"""torch's `module_db`."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.testing._internal.common_modules import ModuleErrorEnum, ModuleInfo, module_db
from torch.testing._internal.common_utils import set_rng_seed

from torch_mydev.conformance._inputs.layouts import layouts_for
from torch_mydev.conformance._judging.describing import describe_call
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.outcomes import gradients
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run, Subject
from torch_mydev.conformance._judging.tolerances import override_in
from torch_mydev.conformance._judging.trees import with_tensors
from torch_mydev.conformance._judging.trials import (
    Kind,
    Outcomes,
    compare,
    compare_non_contiguous,
)
from torch_mydev.conformance._suites import Entry, with_two_quick_dtypes
from torch_mydev.conformance._suites.errors import check_error, made_for_device

# The database lists these for few modules, but the CPU runs most modules in them.
_HALF = (torch.float16, torch.bfloat16)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def entries() -> dict[str, Entry]:
    found = {}
    for info in module_db:
        dtypes = {*info.supported_dtypes("cpu"), *_HALF}
        found[info.name] = with_two_quick_dtypes(
            info.name, functools.partial(_check_module, info), dtypes
        )
        if info.module_error_inputs_func is not None:
            found[f"{info.name}@errors"] = Entry(functools.partial(_check_errors, info))
    return found


def _check_module(info: ModuleInfo, run: Run, dtype: torch.dtype) -> None:
    rules = Rules(dtype, override_in(info.decorators, run.device.type, dtype), sums=True)
    for sample, training in run.samples(_samples(info, dtype, run), _describe):
        given = (sample.forward_input.args, sample.forward_input.kwargs)
        torch.default_generator.manual_seed(0)
        try:
            module = _construct(info, sample).to(dtype).train(training)
            if info.is_lazy:
                module(*given[0], **given[1])
        except Exception as error:
            run.cpu_refused(error)
            continue
        infers = not training or not info.train_and_eval_differ
        check = functools.partial(_check_inputs, module, infers, rules, run)
        describe = functools.partial(_describe_with, sample, training)
        run.judge(Subject(given, check, describe, functools.partial(_call_copy, module)))


def _check_inputs(
    module: torch.nn.Module, infers: bool, rules: Rules, run: Run, given: Arguments
) -> None:
    plain = functools.partial(_forward_and_backward, module, given)
    if compare(run, plain, rules) in (Kind.REFUSED, Kind.DECLARED):
        return
    is_packed = any(isinstance(argument, PackedSequence) for argument in given[0])
    for lay_out in [] if is_packed else layouts_for(given):
        strided = with_tensors(lay_out, given)
        trial = functools.partial(_forward_and_backward, module, strided)
        compare_non_contiguous(run, trial, plain, rules)
    if infers:
        compare(run, functools.partial(_infer, module, given), rules, "inference")


def _call_copy(module: torch.nn.Module, given: Arguments) -> Any:
    return next(_forward_and_backward(module, given, Mover(torch.device("cpu"))))[1]


def _samples(info: ModuleInfo, dtype: torch.dtype, run: Run) -> Iterator[tuple[Any, bool]]:
    set_rng_seed(0)
    for training in (True, False) if info.train_and_eval_differ else (True,):
        try:
            samples = info.module_inputs_func(
                info, device="cpu", dtype=dtype, requires_grad=True, training=training
            )
            yield from ((sample, training) for sample in samples if sample.forward_input)
        except Exception as error:
            run.cpu_refused(error)


def _construct(info: ModuleInfo, sample: Any) -> torch.nn.Module:
    module: torch.nn.Module = info.module_cls(
        *sample.constructor_input.args, **sample.constructor_input.kwargs
    )
    return module


def _forward_and_backward(module: torch.nn.Module, given: Arguments, move: Mover) -> Outcomes:
    module = move.module(module)
    args, kwargs = move(given)
    inputs = move.copies_in((args, kwargs))
    results = module(*args, **kwargs)
    yield "values", results
    yield "inputs", inputs
    yield "buffers", list(module.buffers())
    yield "gradients", gradients(results, [*inputs, *module.parameters()], move)


def _infer(module: torch.nn.Module, given: Arguments, move: Mover) -> Outcomes:
    """Some modules have a fused path for evaluation without gradients."""
    module = move.module(module).eval()
    args, kwargs = move(given)
    with torch.no_grad():
        results = module(*args, **kwargs)
    yield "values", results


def _check_errors(info: ModuleInfo, run: Run, dtype: None) -> None:
    def call(device: torch.device, constructor: Arguments, forward: Arguments) -> None:
        module = info.module_cls(*constructor[0], **constructor[1])
        module.to(device)(*forward[0], **forward[1])

    run.require(torch.float32)
    errors = made_for_device(
        run,
        lambda: info.module_error_inputs_func(
            info, device=str(run.device), dtype=torch.float32, requires_grad=False, training=True
        ),
    )
    # A constructor's errors are the same on every device.
    errors = [error for error in errors if error.error_on == ModuleErrorEnum.FORWARD_ERROR]
    for error in run.samples(errors, lambda error: _describe((error.module_error_input, True))):
        sample = error.module_error_input
        parts = [(p.args, p.kwargs) for p in (sample.constructor_input, sample.forward_input)]
        check_error(run, error, (run.device, *parts), call)


def _describe(sample_and_mode: tuple[Any, bool]) -> str:
    sample, training = sample_and_mode
    return _describe_with(
        sample, training, (sample.forward_input.args, sample.forward_input.kwargs)
    )


def _describe_with(sample: Any, training: bool, given: Arguments) -> str:
    made, mode = sample.constructor_input, "" if training else ".eval()"
    return describe_call(*made.args, **made.kwargs) + mode + describe_call(*given[0], **given[1])
