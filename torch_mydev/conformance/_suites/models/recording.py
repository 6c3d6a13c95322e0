"""The calls to torch that a program makes, in order."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.trees import tensors_in, with_tensors
from torch_mydev.conformance._suites.direct import Arguments, describe

_CPU = torch.device("cpu")
_NO_KERNELS = ("__get__", "__set__", "backward", "tensor", "to", "cpu", "detach", "requires_grad_")


class Call(NamedTuple):
    function: Callable[..., Any]
    given: Arguments  # On the CPU, as they were before the call.
    results: list[torch.Tensor]  # On the CPU.

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def dtype(self) -> torch.dtype | None:
        floats = [t for t in [*self.results, *tensors_in(self.given)] if t.is_floating_point()]
        return floats[0].dtype if floats else None

    def without_autocast(self) -> Arguments:
        """In the dtype in which it ran."""

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            dtype = self.dtype if tensor.is_floating_point() else None
            return tensor.detach().to(dtype or tensor.dtype).requires_grad_(tensor.requires_grad)

        given: Arguments = with_tensors(cast, self.given)
        return given

    def __str__(self) -> str:
        return self.name + describe(self.given)


class Recorder(TorchFunctionMode):
    """Above the dispatcher, where a program makes the same calls on every device."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._device = device

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call.__name__ in _NO_KERNELS:
            return call(*args, **kwargs or {})
        given = Mover(_CPU, source=self._device.type)((args, kwargs or {}))
        results = call(*args, **kwargs or {})
        if tensors_in(results) or call.__name__.startswith("_foreach_"):
            if not torch.is_grad_enabled():
                given = with_tensors(torch.Tensor.detach, given)
            found = [tensor.detach().to(_CPU, copy=True) for tensor in tensors_in(results)]
            self.calls.append(Call(call, given, found))
        return results
