"""Backpropagation through n steps, with few states in memory. docs/iterate.md is the guide."""

import numbers
from collections.abc import Callable
from typing import Literal, TypeVar

import torch

from torch_mydev.autograd._loop import Loop
from torch_mydev.autograd._past import Checkpoints, Inversion

StateT = TypeVar("StateT", bound=torch.Tensor | tuple[torch.Tensor, ...])


def iterate(
    step: Callable[[StateT], StateT],
    x: StateT,
    n: int,
    *,
    inverse: Callable[[StateT], StateT] | None = None,
    checkpoints: int | None = None,
    saved: Literal["output", "input"] = "output",
) -> StateT:
    """Applies `step` to the state `x`, a tensor or a tuple of them, n times.

    The gradients are those of the out-of-place loop, also if `step` works in place; `x` is left
    alone. Backward gets earlier states from `inverse`, or else from `checkpoints` stored ones. A
    Function that overwrites a tensor and saves it sees the new value in backward, or with
    `saved="input"` the old one.
    """
    for name, function in (("step", step), ("inverse", step if inverse is None else inverse)):
        if not callable(function):
            raise TypeError(f"iterate: {name} must be a function, not {type(function).__name__}")
    if not isinstance(n, numbers.Integral) or n < 0:
        raise ValueError(f"iterate: n must be an integer of 0 or more, not {n!r}")
    if checkpoints is not None and (
        not isinstance(checkpoints, numbers.Integral) or checkpoints < 1
    ):
        raise ValueError(
            f"iterate: checkpoints must be an integer of 1 or more, not {checkpoints!r}"
        )
    if checkpoints is not None and inverse is not None:
        raise ValueError("iterate: give checkpoints or inverse, not both")
    if saved not in ("output", "input"):
        raise ValueError(f"iterate: saved must be 'output' or 'input', not {saved!r}")

    loop = Loop(step, x, saved)
    state = [tensor.clone() for tensor in loop.start]
    if not torch.is_grad_enabled():
        for _ in range(n):
            state = loop.call("step", step, state)
    elif inverse is None:
        state = loop.run(state, n, Checkpoints(loop, n, checkpoints or int(n).bit_length() + 1))
    else:
        state = loop.run(state, n, Inversion(loop, n, inverse))
    result: StateT = loop.as_given(state)
    return result
