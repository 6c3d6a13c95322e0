"""Putting a rule in front of the device's kernel for an op. csrc/tools/gate.h is the other half."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch._ops import OpOverload

from torch_mydev import _C
from torch_mydev._tools.as_cuda import card

Rule = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., Any])

library = torch.library.Library("aten", "IMPL")
# A composite op runs at autograd's key, except in inference mode.
COMPOSITE_KEYS = "AutogradPrivateUse1", "PrivateUse1"
_rules = torch.library.Library("mydev_rules", "DEF")
_functions = torch.library.Library("stand_in", "DEF")
_numbers = itertools.count()


def refusal(kind: type[Exception], message: str) -> Exception:
    """`message` is the GPU's own, since programs and their tests match it."""
    whose = card.gpu.name if card.gpu else "every CUDA GPU"
    return kind(f"{message}\n(mydev: this is a GPU's rule; {whose} refuses this.)")


def overloads(name: str) -> list[OpOverload]:
    """For a name like "add.Tensor", that one; for "add", all that the dispatcher has."""
    base, _, chosen = name.partition(".")
    packet = getattr(torch.ops.aten, base, None)  # A release of torch may lack it.
    names = [n for n in (packet.overloads() if packet else ()) if chosen in ("", n)]
    ops = [getattr(packet, n) for n in names]
    return [op for op in ops if torch._C._dispatch_has_kernel(op.name())]


def kernels_of(names: str) -> list[OpOverload]:
    """Each overload of these ops and of their in-place forms that has a kernel for the device."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    forms = (form for name in names.split() for form in (name, f"{name}_"))
    return [op for form in forms for op in overloads(form) if has_kernel(op.name(), "PrivateUse1")]


def by_name(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with the defaults that torch leaves out."""
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def intercept(
    op: OpOverload,
    rule: Rule,
    *,
    dtypes: Iterable[torch.dtype] | None = None,
    key: str = "PrivateUse1",
) -> None:
    """Calls `rule(proceed, *args, **kwargs)` in place of the op's kernel, which is `proceed`.

    With `dtypes`, only calls that have a tensor or an argument of such a dtype reach it.
    """
    kernel = torch.library.get_kernel(op, key)

    def call(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        return rule(functools.partial(kernel.call_boxed, keys), *args, **kwargs)

    _C.add_gate(op.name(), key, _as_op(op, call), list(dtypes or ()), False, False)


def run_on_host(
    op: OpOverload, kernel: Rule, dtypes: Iterable[torch.dtype], *, if_tf32: bool = False
) -> None:
    """Calls `kernel(op, *args, **kwargs)` with CPU tensors, in place of the CPU's kernel.

    The device sees one launch, and a card's memory none of the temporaries.
    """

    def call(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableAutocast():
            return kernel(op, *args, **kwargs)

    _C.add_gate(op.name(), "PrivateUse1", _as_op(op, call), list(dtypes), if_tf32, True)


def on_host(signature: str) -> Callable[[Function], Function]:
    """Makes a function of CPU tensors an op, which the bridge runs for the device's tensors.

    As a GPU's kernel is, it is then one launch: it reads lengths and offsets with no wait, a graph
    can capture it, and its temporaries are not in a card's memory. A dry run calls it with meta
    tensors, for its results' shapes.
    """

    def define(function: Function) -> Function:
        name = _functions.define(function.__name__.lstrip("_") + signature)
        for key in ("CPU", "Meta"):
            _functions.impl(name, function, key)
        return cast(Function, getattr(torch.ops.stand_in, name).default)

    return define


def _as_op(like: OpOverload, kernel: Rule) -> str:
    schema = str(like._schema)
    name = _rules.define(f"rule{next(_numbers)}{schema[schema.index('(') :]}")
    _rules.impl(name, kernel, "CPU", with_keyset=True)
    return f"{_rules.ns}::{name}"
