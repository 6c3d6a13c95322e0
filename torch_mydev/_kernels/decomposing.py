"""Runs an op that has no kernel as other ops, where the driver has kernels for all of those.

Note [Decompositions]
The bridge asks here first. Only running a decomposition shows which ops it calls. So it is run, and
if one of them would take the bridge too, the attempt ends, and the whole op takes the bridge. An
attempt writes only at its end, so a failed one leaves no trace. Failures are remembered by all that
decides them but the tensors' values. torch's Meta kernel then checks the call's shapes, and says
which strides its results have. table.py lists the ops for which that is not enough.
"""

import dis
import functools
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torch_mydev import _C
from torch_mydev._kernels import attention, indexing, optimizers, random, reductions  # noqa: F401
from torch_mydev._kernels.schemas import (
    Op,
    call,
    find,
    functional_form,
    mixes_floats,
    on_meta,
    share_storage,
    tensors_in,
    writes_overlap,
    written,
)
from torch_mydev._kernels.table import OURS, is_unfit

_HALVES = (torch.float16, torch.bfloat16)
_DEEPEST = 8
_thread = threading.local()


class _NoKernel(Exception):
    """An op within an attempt would take the bridge."""


@dataclass
class _Known:
    """Of one kind of call."""

    failed: set[Callable[..., Any]] = field(default_factory=set)
    shaped: dict[Callable[..., Any], Any] = field(default_factory=dict)  # The Meta results.


def run(name: str, arguments: list[Any]) -> Any:
    """The op's results, or NotImplemented."""
    attempts: list[Hashable] = vars(_thread).setdefault("attempts", [])
    results = NotImplemented
    with torch._C.DisableTorchFunction():
        if name.startswith("aten::") and all(map(_is_plain, tensors_in(arguments))):
            described = _describe(arguments)
            # Many decompositions end in the call that they started from.
            if (name, described) not in attempts and len(attempts) < _DEEPEST:
                attempts.append((name, described))
                try:
                    results = _decompose(find(name), arguments, described)
                finally:
                    attempts.pop()
    if results is NotImplemented and attempts:
        raise _NoKernel(name)
    return results


def names() -> list[str]:
    """Of the ops that it may serve, beside those that write their results."""
    return [op.name() for op in (*OURS, *decomposition_table) if isinstance(op, Op)]


def _is_plain(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_nested or x.is_conj() or x.is_neg())


def _decompose(op: Op, arguments: list[Any], described: Hashable) -> Any:
    known = _known(
        op,
        described,
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
    )
    for way in _ways(op):
        if way in known.failed:
            continue
        failures = _C.driver_failures()
        try:
            results = call(way, op, arguments)
        except (_NoKernel, TypeError):  # The second is for a dtype that the device lacks.
            known.failed.add(way)
            continue
        except Exception as error:
            # The bridge has torch's own words for a bad call. What is raised only once must show.
            raiser = _package_that_raised(error)
            if _C.driver_failures() != failures or raiser == "torch_mydev":
                raise
            if raiser != "torch" and _shapes(op, way, arguments) is not None:
                raise
            return NotImplemented
        if results is NotImplemented:
            continue
        if (
            op._schema.is_mutable
            or torch.Tag.dynamic_output_shape in op.tags
            or not tensors_in(results)
        ):
            return results
        if way not in known.shaped:
            known.shaped[way] = _shapes(op, way, arguments)
        try:
            return _conformed(results, known.shaped[way], arguments)
        except _NoKernel:
            known.failed.add(way)
    return NotImplemented


def _package_that_raised(error: Exception) -> str | None:
    """None if an op did, and no statement of Python."""
    if type(error).__module__.startswith("torch_mydev"):
        return "torch_mydev"
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_raise = frame.f_code.co_code[frame.f_lasti] == dis.opmap["RAISE_VARARGS"]
    return str(frame.f_globals["__name__"]).partition(".")[0] if is_raise else None


@functools.lru_cache(maxsize=4096)
def _known(*kind_of_call: Hashable) -> _Known:
    return _Known()


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.device
    if isinstance(value, list):
        return tuple(map(_describe, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)


@functools.cache
def _ways(op: Op) -> tuple[Callable[..., Any], ...]:
    def ways() -> Iterator[Callable[..., Any]]:
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        if op in OURS:
            yield OURS[op]
        # Batch norm writes to arguments that its schema calls inputs.
        if op.is_view or "batch_norm" in op.name():
            return
        if op._schema.is_mutable:
            if (functional := functional_form(op)) and not is_random:
                yield functools.partial(_through_functional, op, functional)
            return
        # Pointwise kernels take any layout, and their halves are widened on the way to them.
        if op.name() in _C.native_ops() and torch.Tag.pointwise not in op.tags and not is_random:
            yield functools.partial(_in_usual_form, op)
        if op in decomposition_table and op not in OURS and not is_random and not is_unfit(op):
            yield functools.partial(_as_torch_does, op)

    return tuple(ways())


def _as_torch_does(op: Op, *args: Any, **kwargs: Any) -> Any:
    # Its decompositions promote dtypes that the CPU's kernels refuse.
    if torch.Tag.pointwise not in op.tags:
        given = tensors_in((args, kwargs))
        # A loss also refuses targets of other integers than these.
        unusual = {x.dtype for x in given} - {torch.int64, torch.bool}
        if mixes_floats(given) or ("loss" in op.name() and len(unusual) > 1):
            return NotImplemented
    return decomposition_table[op](*args, **kwargs)


def _in_usual_form(op: Op, *args: Any, **kwargs: Any) -> Any:
    """Kernels are most often written for contiguous tensors of float32."""

    def usual(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            dtype = torch.float32 if value.dtype in _HALVES else value.dtype
            return value.to(dtype, memory_format=torch.contiguous_format).contiguous()
        return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value

    given = tensors_in((args, kwargs))
    # Widening would hide that the dtypes differ, which is mostly an error.
    if mixes_floats(given) and "attention" not in op.name():
        return NotImplemented
    if all(x.dtype not in _HALVES and x.is_contiguous() for x in given):
        return NotImplemented
    return op(*tree_map(usual, args), **tree_map(usual, kwargs))


def _through_functional(op: Op, functional: Op, *args: Any, **kwargs: Any) -> Any:
    arguments = [*args, *kwargs.values()]
    targets, inputs = written(op, arguments), arguments[: len(functional._schema.arguments)]
    is_out = len(inputs) < len(arguments)
    # The CPU's kernels have rules of their own for a target that overlaps an input.
    if writes_overlap(op, arguments):
        return NotImplemented
    if len(targets) != len(op._schema.returns):
        return NotImplemented
    try:
        results = call(functional, functional, inputs)
    except _NoKernel:  # torch may build that form from this one.
        results = _decompose(functional, inputs, _describe(inputs))
    results = tensors_in(results)
    if len(results) != len(targets) or not all(
        (target.dtype, target.device) == (result.dtype, result.device)
        and (target.shape == result.shape or (is_out and target.numel() == 0))
        for target, result in zip(targets, results, strict=True)
    ):
        return NotImplemented
    for target, result in zip(targets, results, strict=True):
        if target.shape != result.shape:
            target.resize_(result.shape)
            if torch.ops.aten.is_non_overlapping_and_dense(result):
                target.as_strided_(result.shape, result.stride())
        target.copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _shapes(op: Op, way: Callable[..., Any], arguments: list[Any]) -> Any:
    """The results on Meta. None if the call is invalid, or not one that this way is made for."""
    try:
        if getattr(way, "func", None) is _as_torch_does:
            call(way, op, on_meta(arguments))
            _check_dtypes(op, arguments)
        return call(op, op, on_meta(arguments))
    except Exception:
        return None


def _check_dtypes(op: Op, arguments: list[Any]) -> None:
    """Raises if the CPU has no kernel for them. It is asked where one element makes a safe call."""
    has_no_shape = not any(isinstance(value, list | torch.device) for value in arguments)
    if torch.Tag.pointwise in op.tags or (has_no_shape and len(tensors_in(arguments)) == 1):
        ones = tree_map_only(
            torch.Tensor,
            lambda x: torch.ones([1] * x.dim(), dtype=x.dtype, device="cpu"),
            arguments,
        )
        try:
            call(op, op, ones)
        except NotImplementedError:
            raise
        except (RuntimeError, IndexError, ValueError):
            pass  # The other arguments do not fit so small a tensor.


def _conformed(results: Any, shaped: Any, arguments: list[Any]) -> Any:
    """The results with the strides and dtypes of the Meta ones, and on memory of their own."""
    taken, wanted = tensors_in(arguments), tree_leaves(shaped)
    if shaped is None or len(wanted) != len(tree_leaves(results)):
        raise _NoKernel

    def conform(result: Any) -> Any:
        like = wanted.pop(0)
        if result is None or like is None:
            return None
        is_widened = result.dtype == torch.float32 and like.dtype in _HALVES
        if result.shape != like.shape or not (result.dtype == like.dtype or is_widened):
            raise _NoKernel
        size = result.numel() * result.itemsize
        is_own = result.untyped_storage().nbytes() == size and not any(
            share_storage(result, x) for x in taken
        )
        if is_widened or result.stride() != like.stride() or not is_own:
            result = torch.empty_like(like, device=result.device).copy_(result)
        taken.append(result)
        return result

    return tree_map(conform, results)
