"""What a Python autograd Function's inputs were before it overwrote them."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_APPLY = torch.autograd.Function.apply.__code__


def is_alias(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


class FunctionInputs(TorchFunctionMode):
    """Copies a Function's inputs when its forward first calls torch, and so before it can write."""

    def __init__(self) -> None:
        super().__init__()
        self._call: FrameType | None = None
        self._inputs: list[tuple[torch.Tensor, int, torch.Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A Function's forward runs with autograd off.
        frame: FrameType | None = None if torch.is_grad_enabled() else sys._getframe(1)
        while frame is not None and frame is not self._call and frame.f_code is not _APPLY:
            frame = frame.f_back
        if frame is not None and frame is not self._call and not self._is_within_call(frame):
            self._call = frame
            self._inputs = [
                (tensor, tensor._version, tensor.clone())
                for tensor in frame.f_locals["args"]
                # Autograd lets no Function overwrite a parameter.
                if isinstance(tensor, torch.Tensor)
                and not (tensor.is_leaf and tensor.requires_grad)
            ]
        return func(*args, **(kwargs or {}))

    def __exit__(self, *exception: Any) -> None:
        self._call, self._inputs = None, []
        super().__exit__(*exception)

    def _is_within_call(self, frame: FrameType | None) -> bool:
        while frame is not None and frame is not self._call:
            frame = frame.f_back
        return frame is not None

    def before_overwrite(self, saved: torch.Tensor, saver: FrameType) -> torch.Tensor | None:
        """The old value, if `saver` is a Function's call that has overwritten the tensor."""
        for tensor, version, old in self._inputs if saver is self._call else []:
            if tensor._version != version and is_alias(saved, tensor) and saved.is_set_to(tensor):
                return old
        return None
