"""The dtypes that a device declares it lacks, and the evidence that a call needs one.

Note [Declared dtypes]
A call whose arguments or results on the CPU have such a dtype is not run on the device. Any other
call is, since a device may do without a dtype that the CPU uses on the way. An error is then
excused only if it refuses a dtype by name, and the CPU makes a tensor of that dtype in the same
step. So a kernel that reaches for float64 of its own accord fails, and so does every wrong value.
"""

import contextlib
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from torch_mydev.conformance._judging.describing import dtype_name
from torch_mydev.conformance._judging.moving import Mover, dtypes_in
from torch_mydev.conformance._judging.run import Run, means_unsupported

_COMPOSITES = (
    torch._C.DispatchKey.CompositeExplicitAutograd,
    torch._C.DispatchKey.CompositeExplicitAutogradNonFunctional,
)


def lacking_on(device: torch.device) -> frozenset[torch.dtype]:
    """Empty if the backend declares nothing."""
    try:
        supported = set(torch.accelerator.get_device_capability(device)["supported_dtypes"])
    except Exception:
        return frozenset()
    every = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return frozenset(every - supported if supported else ())


def excuses(run: Run, error: BaseException, on_cpu: Callable[[], Iterable[torch.dtype]]) -> bool:
    """See Note [Declared dtypes]. `on_cpu` gives the dtypes that the CPU makes in that step."""
    if not run.lacking or not (isinstance(error, TypeError) or means_unsupported(error)):
        return False
    check = run.check
    run.step("cpu")
    needed = run.lacking.intersection(on_cpu())
    run.step(check)
    return run.leaves_out(*(dtype for dtype in needed if _is_named(dtype, str(error))))


def dtypes_made_by(call: Callable[[], object]) -> set[torch.dtype]:
    """Up to where it raises, if it does."""
    recorder = _Recorder()
    with contextlib.suppress(Exception), recorder:
        call()
    return recorder.dtypes


def _is_named(dtype: torch.dtype, message: str) -> bool:
    in_cpp = torch.empty(0, dtype=dtype).type().removeprefix("torch.").removesuffix("Tensor")
    return re.search(rf"\b({dtype_name(dtype)}|{in_cpp})\b", message) is not None


class _Recorder(TorchDispatchMode):
    """Sees into the code that torch runs on every device, but not into the CPU's own kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()
        self._entered: set[object] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **kwargs or {})
        self.dtypes |= dtypes_in(results)
        if op not in self._entered and (key := _composite_key(op)) is not None:
            # Watching can change what a composite does, so the results are those from above.
            self._entered.add(op)
            with contextlib.suppress(Exception), self:
                op._op_dk(key, *args, **kwargs or {})
            self._entered.remove(op)
        return results


def _composite_key(op: Any) -> torch._C.DispatchKey | None:
    """None if the CPU has a kernel of its own, or if the op can't be run twice."""
    if op.namespace != "aten" or op._schema.is_mutable or op.is_view:
        return None
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU):
        return None
    return next(filter(op.has_kernel_for_dispatch_key, _COMPOSITES), None)


class CpuStandIns(TorchFunctionMode):
    """Makes on the CPU each tensor that the device refuses for its dtype.

    A generator of samples ends at its first error, which would lose all the samples after it.
    """

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return call(*args, **kwargs or {})
        except Exception:
            move = Mover(torch.device("cpu"), source=self._run.device.type)
            results = call(*move(args), **move(kwargs or {}))
            if self._run.lacking.isdisjoint(dtypes_in(results)):
                raise
            return results
