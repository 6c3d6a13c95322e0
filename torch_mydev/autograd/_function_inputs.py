"""What a Python autograd Function's inputs were before it overwrote them."""

import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd import Function, _get_sequence_nr
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_forwards: weakref.WeakKeyDictionary[CodeType, bool] = weakref.WeakKeyDictionary()


def _functions(base: type[Function] = Function) -> Iterator[type[Function]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _functions(subclass)


def _codes(function: Any) -> Iterator[CodeType]:
    """Of a callable, and of all that it wraps."""
    if hasattr(function, "__code__"):
        yield function.__code__
    elif inspect.isfunction(call := type(function).__call__):
        yield call.__code__
    for inner in ("__wrapped__", "func"):
        if callable(getattr(function, inner, None)):
            yield from _codes(getattr(function, inner))


def _is_forward(code: CodeType) -> bool:
    """Function.apply leaves no Python frame to look for, so it is the forwards that are known."""
    if code not in _forwards:
        _forwards[code] = any(code in _codes(function.forward) for function in _functions())
    return _forwards[code]


def _tensors_of(frame: FrameType) -> list[torch.Tensor]:
    """Among its variables, which are its arguments for as long as it has not called torch."""
    leaves = tree_leaves(list(frame.f_locals.values()))
    return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())


def is_alias(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


class FunctionInputs(TorchFunctionMode):
    """Copies a Function's inputs when its forward first calls torch, and so before it can write."""

    def __init__(self, pack_hook: Callable[..., Any]) -> None:
        super().__init__()
        self._pack_hook = pack_hook
        self._may_miss_saves = False
        self._call: FrameType | None = None
        self._next_node = -1
        self._inputs: list[tuple[torch.Tensor, int, torch.Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Forward AD is off in a Function's forward and setup_context, even under enable_grad().
        is_inside = not torch._C._is_fwd_grad_enabled()
        frame: FrameType | None = sys._getframe(1) if is_inside else None
        while frame is not None and frame is not self._call and not _is_forward(frame.f_code):
            frame = frame.f_back
        if frame is not None and frame is not self._call and not self._is_within_call(frame):
            self._end_call()
            self._call = frame
            hook = torch._C._autograd._top_saved_tensors_default_hooks(False)[0]
            self._may_miss_saves = getattr(hook, "__func__", None) is not self._pack_hook
            self._inputs = [
                (tensor, tensor._version, tensor.clone())
                for tensor in _tensors_of(frame)
                # Autograd lets no Function overwrite a parameter.
                if not (tensor.is_leaf and tensor.requires_grad)
            ]
        result = func(*args, **(kwargs or {}))
        if is_inside:
            self._next_node = _get_sequence_nr()
        return result

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._end_call()

    def _end_call(self) -> None:
        inputs, self._inputs, self._call = self._inputs, [], None
        if self._may_miss_saves and any(
            tensor._version != version for tensor, version, _ in inputs
        ):
            raise RuntimeError(
                "iterate: with saved='input', a Function that overwrites its input can't run under "
                "other saved-tensor hooks, such as checkpoint's, that take what it saves"
            )

    def _is_within_call(self, frame: FrameType | None) -> bool:
        while frame is not None and frame is not self._call:
            frame = frame.f_back
        return frame is not None

    def before_overwrite(self, saved: torch.Tensor) -> torch.Tensor | None:
        """The old value, if the Function that is saving the tensor has overwritten it."""
        # A Function saves after its forward has returned, and before autograd makes another node.
        is_its_save = _get_sequence_nr() == self._next_node or self._is_within_call(
            sys._getframe(1)
        )
        for tensor, version, old in self._inputs if is_its_save else []:
            is_overwritten = tensor._version != version and is_alias(saved, tensor)
            if is_overwritten and (found := _same_view_of(old, saved, tensor)) is not None:
                self._may_miss_saves = False  # The other hooks pass its saves on.
                return found
        return None


def _same_view_of(old: torch.Tensor, saved: torch.Tensor, now: torch.Tensor) -> torch.Tensor | None:
    """What `saved` is to `now`, of its copy `old`; None if it is no part of `now`."""
    if saved.is_set_to(now):
        return old
    start = saved.storage_offset() - now.storage_offset()
    last = start + sum((n - 1) * step for n, step in zip(saved.shape, saved.stride(), strict=True))
    is_part = (
        old.stride() == now.stride()
        and saved.dtype == now.dtype
        and 0 <= start <= last < now.numel()
    )
    return old.as_strided(saved.shape, saved.stride(), start) if is_part else None
