"""What the steps of `iterate` use besides their state, which a replay must find unchanged."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


class Outside(TorchFunctionMode):
    """Notes the generators that are used, and the tensors that are read but were not made here."""

    def __init__(self, state: list[torch.Tensor]) -> None:
        super().__init__()
        self.generators: dict[torch.Generator, torch.Tensor] = {}  # With their first states.
        # A version for a tensor from outside, and None for one that a step made.
        self._versions = WeakIdKeyDictionary()
        for tensor in state:
            self._versions[tensor] = None
        self._watched: list[tuple[torch.Tensor, int]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, torch.Generator) and value not in self.generators:
                self.generators[value] = value.get_state()
            elif isinstance(value, torch.Tensor) and not value.is_inference():
                self._versions.setdefault(value, value._version)
        result = func(*args, **(kwargs or {}))
        for value in tree_leaves(result):
            if isinstance(value, torch.Tensor):
                self._versions.setdefault(value, None)
        return result

    def finish(self) -> None:
        """Called after the last step."""
        read = [(t, version) for t, version in self._versions.items() if version is not None]
        self._versions.clear()
        self._watched = [(t, version) for t, version in read if t._version == version]
        # Integers are counters, such as batch norm's.
        if any(t._version != version and t.is_floating_point() for t, version in read):
            warnings.warn(
                "iterate: step changes a tensor that is not part of its state. If its result "
                "depends on that tensor, the gradients are wrong; make the tensor part of x.",
                stacklevel=4,
            )

    def check(self) -> None:
        if any(tensor._version != version for tensor, version in self._watched):
            raise RuntimeError(
                "iterate: a tensor that step uses was modified by an inplace operation before "
                "backward"
            )
