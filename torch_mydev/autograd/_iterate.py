"""Backpropagation through n steps, with few states in memory. docs/iterate.md is the guide."""

import numbers
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_mydev.autograd._loop import Loop
from torch_mydev.autograd._past import Checkpoints, Inversion
from torch_mydev.autograd._steps import Steps, Tensors, Tree

StateT = TypeVar("StateT")


def iterate(
    step: Callable[[StateT], StateT],
    x: StateT,
    n: int,
    *,
    inverse: Callable[[StateT], StateT] | None = None,
    checkpoints: int | None = None,
    saved: Literal["output", "input"] = "output",
) -> StateT:
    """Applies `step` to the state `x`, a tensor or any nest of them, n times.

    The gradients are those of the out-of-place loop, also if `step` works in place; `x` is left
    alone. Backward gets earlier states from `inverse`, or else from `checkpoints` stored ones. A
    Function that overwrites a tensor and saves it sees the new value in backward, or with
    `saved="input"` the old one.
    """
    if not isinstance(n, numbers.Integral) or n < 0:
        raise ValueError(f"iterate: n must be an integer of 0 or more, not {n!r}")
    _check("iterate", step, inverse, checkpoints)
    if saved not in ("output", "input"):
        raise ValueError(f"iterate: saved must be 'output' or 'input', not {saved!r}")

    def call(is_step: bool, state: Any, index: int) -> tuple[Any, None]:
        return (step if is_step or inverse is None else inverse)(state), None

    steps = Steps("iterate", step, x, call)
    result: StateT = _uncompiled(_run)(steps, n, inverse, checkpoints, saved)
    return result


def scan(
    step: Callable[[StateT, Any], tuple[StateT, Any]],
    init: StateT,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    inverse: Callable[[StateT, Any], StateT] | None = None,
    checkpoints: int | None = None,
) -> tuple[StateT, Any]:
    """Runs `state, y = step(state, x)` for each `x` of `xs`. Gives the last state, and all ys.

    It is JAX's scan, with the memory of `iterate`. `xs` is a nest of tensors, which it takes along
    their first dimension, and of other sequences, such as a `range` for the index, or an
    `nn.ModuleList`. `inverse(state, x)` gives the state before a step.
    """
    _check("scan", step, inverse, checkpoints)
    leaves, spec = tree_flatten(xs)
    n = _length_of([leaf for leaf in leaves if leaf is not None], length)
    # Indexing each step would make a whole gradient of `xs` for each.
    leaves = [leaf.unbind() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def call(is_step: bool, state: Any, index: int) -> tuple[Any, Any]:
        place = n - 1 - index if reverse else index
        x = tree_unflatten([None if leaf is None else leaf[place] for leaf in leaves], spec)
        result = (step if is_step or inverse is None else inverse)(state, x)
        if not is_step:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: step must return a pair: the next state, and an output or None")
        return result[0], result[1]

    steps = Steps("scan", step, init, call)
    last = _uncompiled(_run)(steps, n, inverse, checkpoints, "output")
    outputs, steps.outputs = steps.outputs[:: -1 if reverse else 1], []
    return last, _stacked(outputs, n)


def _length_of(sequences: list[Any], length: int | None) -> int:
    for one in sequences:
        is_sequence = (
            one.dim() > 0 if isinstance(one, torch.Tensor) else hasattr(one, "__getitem__")
        )
        if not is_sequence:
            raise TypeError(
                f"scan: each part of xs must be a tensor with a dimension, or a sequence, not "
                f"{one!r}. A list or tuple counts as several parts; stack its items"
            )
    if length is not None and (not isinstance(length, numbers.Integral) or length < 0):
        raise ValueError(f"scan: length must be an integer of 0 or more, not {length!r}")
    lengths = {*map(len, sequences), *([] if length is None else [int(length)])}
    if len(lengths) != 1:
        raise ValueError(
            f"scan: xs and length must give one number of steps, not {sorted(lengths)}"
        )
    return lengths.pop()


def _stacked(outputs: list[tuple[Tree, Tensors]], n: int) -> Any:
    if not outputs:
        return None
    first = outputs[0][0]
    if len(outputs) != n or any(
        tree.spec != first.spec or len(tensors) != len(outputs[0][1]) for tree, tensors in outputs
    ):
        raise TypeError("scan: every step's output must have the same structure")
    columns = zip(*(tree_leaves(tree.filled(tensors)) for tree, tensors in outputs), strict=True)
    stacks = [
        None
        if c[0] is None
        else torch.stack(c)
        if isinstance(c[0], torch.Tensor)
        else torch.tensor(c)
        for c in columns
    ]
    return Tree(first.spec, stacks).filled([])


def _check(name: str, step: object, inverse: object, checkpoints: object) -> None:
    for role, function in (("step", step), ("inverse", step if inverse is None else inverse)):
        if not callable(function):
            raise TypeError(f"{name}: {role} must be a function, not {type(function).__name__}")
    if checkpoints is not None and (
        not isinstance(checkpoints, numbers.Integral) or checkpoints < 1
    ):
        raise ValueError(
            f"{name}: checkpoints must be an integer of 1 or more, not {checkpoints!r}"
        )
    if checkpoints is not None and inverse is not None:
        raise ValueError(f"{name}: give checkpoints or inverse, not both")


def _uncompiled(function: Any) -> Any:
    breaks_graph = torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()
    return torch.compiler.disable(function) if breaks_graph else function


def _run(steps: Steps, n: int, inverse: Any, checkpoints: int | None, saved: str) -> Any:
    state = [tensor.clone() for tensor in steps.start]
    is_forward_mode = forward_ad._current_level >= 0
    # A trace that is made without autograd may be run with it.
    if not (torch.is_grad_enabled() or is_forward_mode or torch.jit.is_tracing()):
        for index in range(n):
            state = steps.take(index, state)
    elif is_forward_mode or _is_traced(state):
        if saved == "input" and (torch.is_grad_enabled() or is_forward_mode):
            raise RuntimeError(
                "iterate: saved='input' does not work in forward mode, under torch.func, or "
                "while tracing or exporting"
            )
        for index in range(n):
            # The next step may overwrite what this one has saved.
            state = [tensor.clone() for tensor in steps.take(index, state)]
    else:
        loop, capacity = Loop(steps, saved), checkpoints or int(n).bit_length() + 1
        past = Checkpoints(loop, n, capacity) if inverse is None else Inversion(loop, n)
        state = loop.run(state, n, past)
    return steps.last(state)


def _is_traced(state: list[torch.Tensor]) -> bool:
    """Whether the steps' tensors are stand-ins, on which backward could not run a step again."""
    return (
        torch._C._are_functorch_transforms_active()
        or torch.jit.is_tracing()
        or any(is_fake(tensor) or tensor.is_meta for tensor in state)
    )
