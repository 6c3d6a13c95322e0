"""Judges one call of any function of torch's, such as one that a model made."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_mydev.conformance._judging.describing import describe_call
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.outcomes import gradients
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run, Subject
from torch_mydev.conformance._judging.trials import Outcomes, compare

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# From the results and the tensors that were passed, to what is compared of each.
Pick = Callable[[Any, list[torch.Tensor]], tuple[Any, Any]]


def judge_call(
    run: Run,
    function: Callable[..., Any],
    given: Arguments,
    rules: Rules,
    pick: Pick = lambda results, inputs: (results, inputs),
    *,
    may_shrink: bool = True,
) -> None:
    def trial(given: Arguments, move: Mover) -> Outcomes:
        args, kwargs = move(given)
        inputs = move.copies_in((args, kwargs))
        results, left = pick(function(*args, **kwargs), inputs)
        yield "values", results
        yield "inputs", left
        if any(tensor.requires_grad for tensor in inputs):
            yield "gradients", gradients(results, inputs, move)

    def check(given: Arguments) -> None:
        compare(run, functools.partial(trial, given), rules)

    def call(given: Arguments) -> Any:
        return next(trial(given, Mover(torch.device("cpu"))))[1]

    if may_shrink:
        run.judge(Subject(given, check, describe, call))
    else:
        check(given)


def describe(given: Arguments) -> str:
    return describe_call(*given[0], **given[1])
