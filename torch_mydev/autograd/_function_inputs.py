"""What a Python autograd Function's inputs were before it overwrote them."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_mydev._saving import FUNCTION_APPLY


def is_alias(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]


class FunctionInputs(TorchFunctionMode):
    """Copies a Function's inputs when its forward first calls torch, and so before it can write."""

    def __init__(self, pack_hook: Callable[..., Any]) -> None:
        super().__init__()
        self._pack_hook = pack_hook
        self._may_miss_saves = False
        self._call: FrameType | None = None
        self._inputs: list[tuple[torch.Tensor, int, torch.Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # A Function's forward runs with autograd off.
        frame: FrameType | None = None if torch.is_grad_enabled() else sys._getframe(1)
        while frame is not None and frame is not self._call and frame.f_code is not FUNCTION_APPLY:
            frame = frame.f_back
        if frame is not None and frame is not self._call and not self._is_within_call(frame):
            self._end_call()
            self._call = frame
            hook = torch._C._autograd._top_saved_tensors_default_hooks(False)[0]
            self._may_miss_saves = getattr(hook, "__func__", None) is not self._pack_hook
            self._inputs = [
                (tensor, tensor._version, tensor.clone())
                for tensor in frame.f_locals["args"]
                # Autograd lets no Function overwrite a parameter.
                if isinstance(tensor, torch.Tensor)
                and not (tensor.is_leaf and tensor.requires_grad)
            ]
        return func(*args, **(kwargs or {}))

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
        for tensor, version, old in self._inputs if self._is_within_call(sys._getframe(1)) else []:
            if tensor._version != version and is_alias(saved, tensor) and saved.is_set_to(tensor):
                self._may_miss_saves = False  # The other hooks pass its saves on.
                return old
        return None
