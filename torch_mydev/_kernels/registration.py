"""Gives the runtime a vendor's kernels and the decompositions, just before it registers its ops."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_mydev._kernels import schemas
from torch_mydev._kernels.schemas import Op

_Function = Callable[..., Any]
_in_python: dict[Op, tuple[_Function, _Function | None]] = {}
# csrc/ops registers these whatever the driver has, since they make memory or move it.
_THE_RUNTIMES = """empty empty_strided resize_ set_ is_set_to _lazy_clone record_stream _copy_from
    _local_scalar_dense _has_compatible_shallow_copy_type _fused_sdp_choice""".split()


def add(op: Op, forward: _Function, backward: _Function | None) -> None:
    """Raises ValueError, so that activation can't fail halfway."""
    _check(op)
    if op in _in_python:
        raise ValueError(f"{op.name()} has a kernel in Python already")
    if backward and not _is_composite(op):
        raise ValueError(
            f"{op.name()} has torch's derivative formula, so it takes no backward; "
            "give the ops of that formula kernels instead"
        )
    kinds = [str(x.type) for x in op._schema.arguments]
    if backward and (
        any(x.alias_info for x in op._schema.arguments)
        or any("List" in kind and "Tensor" in kind for kind in kinds)
        or any(str(x.type) != "Tensor" for x in op._schema.returns)
    ):
        raise ValueError(
            f"{op.name()} has a write, a list of tensors or a result that is no tensor, "
            "so it takes no backward"
        )
    _in_python[op] = forward, backward


def install() -> None:
    """Raises ValueError for a kernel of the driver that is named for no op."""
    from torch_mydev import _C
    from torch_mydev._kernels import by_name

    ways: dict[Op, list[_Function]] = {
        op: [functools.partial(_call_checked, forward, op)]
        for op, (forward, _) in _in_python.items()
    }
    for name in sorted({name for name in _C.kernel_names() if name.startswith("aten::")}):
        try:
            _check(op := schemas.find(name))
        except ValueError as error:
            raise ValueError(
                f"the driver {_C.driver_name()} has a kernel {name}: {error}"
            ) from None
        ways.setdefault(op, []).append(functools.partial(by_name.run, name, op))
    for op, functions in ways.items():
        backward = _in_python.get(op, (None, None))[1]
        _C.add_kernel(
            op._schema.name,
            op._schema.overload_name,
            functools.partial(_first_to_accept, functions),
            backward and functools.partial(_differentiate, backward, op),
        )

    if _decomposes():
        from torch_mydev._kernels import decomposing

        _C.decompose_with(decomposing.run)


def ops_to_force() -> list[str]:
    """Those on which MYDEV_FORCE_FALLBACK has an effect."""
    from torch_mydev import _C

    if not _decomposes():
        return _C.native_ops()
    from torch_mydev._kernels import decomposing

    return _C.native_ops() + decomposing.names()


def _decomposes() -> bool:
    from torch_mydev import _C

    # A driver of version 1.0 keeps the ways that it was tested with.
    return _C.driver_version() >= (1, 1) and not all(map(_C.is_cpu, range(_C.device_count())))


def _check(op: Op) -> None:
    if op.is_view or op.overloadpacket.__name__ in _THE_RUNTIMES:
        raise ValueError(
            f"{op.name()} computes nothing: views, allocation and transfers take no kernel"
        )


def _is_composite(op: Op) -> bool:
    keys = torch._C.DispatchKey
    return op.has_kernel_for_dispatch_key(
        keys.CompositeImplicitAutograd
    ) and not op.has_kernel_for_dispatch_key(keys.CPU)


def _call_checked(function: _Function, op: Op, arguments: list[Any]) -> Any:
    results = schemas.call(function, op, arguments)
    if results is NotImplemented or op._schema.is_mutable:
        return results
    if results is None and op._schema.returns:
        raise TypeError(
            f"the kernel of {op.name()} returned None; to decline, return NotImplemented"
        )

    def checked(result: torch.Tensor) -> torch.Tensor:
        if result.is_cpu:
            raise TypeError(f"the kernel of {op.name()} returned a tensor on the CPU")
        is_view = any(schemas.share_storage(result, x) for x in schemas.tensors_in(arguments))
        return result.clone() if is_view else result

    return tree_map_only(torch.Tensor, checked, results)


def _first_to_accept(functions: list[_Function], arguments: list[Any]) -> Any:
    with torch._C.DisableTorchFunction():
        for function in functions:
            if (results := function(arguments)) is not NotImplemented:
                return results
    return NotImplemented


def _differentiate(
    backward: _Function, op: Op, grads: list[torch.Tensor], arguments: list[Any]
) -> Any:
    with torch._C.DisableTorchFunction():
        results = schemas.call(functools.partial(backward, *grads), op, arguments)
    if results is NotImplemented:
        return results
    results = results if isinstance(results, tuple | list) else [results]
    if len(results) != (count := sum("Tensor" in str(x.type) for x in op._schema.arguments)):
        raise TypeError(
            f"the backward of {op.name()} gave {len(results)} gradients for {count} tensor "
            "arguments"
        )
    return results
