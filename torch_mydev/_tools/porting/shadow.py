"""MYDEV_COMPARE: runs the CPU's kernel beside each native one, and saves a call that differs."""

import contextlib
import functools
import io
import os
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from torch_mydev import _backend
from torch_mydev._kernels import schemas
from torch_mydev._kernels.schemas import tensors_in
from torch_mydev._toolkit.saving import plain_saving
from torch_mydev._tools.checking import sites
from torch_mydev.conformance._judging.describing import describe_call
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.snapshots import Anywhere
from torch_mydev.conformance._judging.trials import Kind, Outcomes, compare

_FORMAT, _VERSION = "torch-mydev call", 1
_CPU = torch.device("cpu")
_state = threading.local()


@dataclass(frozen=True)
class Call:
    """One call of an op, with its tensors on the CPU."""

    op: str  # Like aten::add.Tensor.
    arguments: list[Any]  # All of the schema's, in its order.
    grad: Any = None  # If there is one, the call is the op's backward. Several results have a list.
    wanted: tuple[int, ...] = ()  # Which arguments that gives gradients for.

    @property
    def overload(self) -> Any:
        namespace, _, rest = self.op.partition("::")
        name, _, overload = rest.partition(".")
        return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")

    def run(self, move: Mover) -> Any:
        arguments, grad = move((self.arguments, self.grad))
        sources = [arguments[index].requires_grad_() for index in self.wanted]
        if (
            self.op == "aten::cross_entropy_loss"
            and move.device == _CPU
            and arguments[2] is not None
        ):
            # The device takes half-precision logits with a float32 weight, and the CPU does not.
            arguments[0] = arguments[0].to(
                torch.promote_types(arguments[0].dtype, arguments[2].dtype)
            )
        with torch.enable_grad():
            result = schemas.call(self.overload, self.overload, arguments)
        if grad is None:
            return result if self.overload._schema.returns else arguments[0]
        both = zip(tensors_in(result), tensors_in(grad), strict=True)
        outputs, grads = zip(*((y, dy.to(y)) for y, dy in both if y.requires_grad), strict=True)
        return torch.autograd.grad(outputs, sources, grads, materialize_grads=True)

    def check(self) -> None:
        """Raises if there is nothing to compare the device with."""
        self.run(Mover(_CPU))
        if not tensors_in(self.arguments):
            raise ValueError(f"{self.op} has no tensor among its arguments")

    def fault_in(self, results: Any) -> str | None:
        """How the device's results differ from the CPU's, if they do."""

        def trial(move: Mover) -> Outcomes:
            yield "values", Anywhere(self.run(move) if move.device == _CPU else results)

        run = Run(_backend.name)
        rules = Rules(tensors_in(self.arguments)[0].dtype, least_scale=self._least_scale())
        try:
            kind = compare(run, trial, rules)
        except Wrong as fault:
            return str(fault)
        if kind == Kind.REFUSED:
            _say_once(
                f"{_backend.name}: {self.op} is not compared, since {run.why_nothing_compared}"
            )
        return None

    def _least_scale(self) -> float:
        """Cross-entropy's results are differences of terms near 1, however small they come out."""
        if self.op != "aten::cross_entropy_loss":
            return 0
        logits, _, _, reduction, *_ = self.arguments
        rows = logits.numel() // logits.shape[min(1, logits.dim() - 1)]
        is_mean, is_sum = reduction == 1, reduction == 2
        if self.grad is None:
            return float(rows) if is_sum else 1.0
        return float(self.grad.abs().max()) / int(rows if is_mean else 1)

    def __str__(self) -> str:
        side = "" if self.grad is None else "the backward of "
        return f"{side}{self.op}{describe_call(*self.arguments)}"


def start(arguments: list[Any], op: str, grad: Any) -> Callable[..., None] | None:
    """The runtime calls this before a native kernel, and what it returns with the results."""
    # Copies to the CPU are not allowed in a capture, and the CPU draws other random numbers.
    is_random = torch.Tag.nondeterministic_seeded in Call(op, []).overload.tags
    if is_random or torch.get_device_module(_backend.name).is_current_stream_capturing():
        return None
    before = _aside(lambda: _to_cpu((arguments, grad)))

    def finish(results: Any) -> None:
        # An in-place _foreach op returns nothing.
        found = _to_cpu(results if Call(op, []).overload._schema.returns else arguments[0])
        wanted: tuple[int, ...] = ()
        if grad is not None:  # There is a gradient, or None, for each argument that is a tensor.
            parameters = Call(op, []).overload._schema.arguments
            places = [
                i for i, parameter in enumerate(parameters) if "Tensor" in str(parameter.type)
            ]
            wanted = tuple(i for i, one in zip(places, found, strict=True) if one is not None)
            found = tensors_in(found)
        call = Call(op, before[0], before[1], wanted)
        if fault := call.fault_in(found):
            raise RuntimeError(
                f"{_backend.name}: {call} differs from the CPU: {fault}\n  {_where()}\n  "
                f"{_save(call)}"
            )

    return None if before is None else lambda results: _aside(lambda: finish(results))


def replay(path: Path) -> tuple[Call, str | None]:
    """Runs a saved call on the device. Raises ValueError for a file that holds none that runs."""
    fields = _read(path)
    try:
        call = Call(**fields)
        call.check()
    except Exception as error:
        raise ValueError(f"the call in {path} can't be run: {_first_line(error)}") from None
    try:
        results = _aside(lambda: _to_cpu(call.run(Mover(torch.device(_backend.name)))))
    except RuntimeError as error:
        return call, f"the device raised {_first_line(error)}"
    return call, call.fault_in(results)


def _read(path: Path) -> Any:
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise ValueError(f"can't read {path}: {error.strerror}") from None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            saved = torch.load(io.BytesIO(contents), "cpu", weights_only=True)
    except Exception:  # What torch raises depends on where the bytes stop making sense.
        saved = None
    if not isinstance(saved, dict) or saved.get("format") != _FORMAT:
        raise ValueError(f"{path} is not a call that MYDEV_COMPARE saved")
    if (version := repr(saved.get("version"))) != repr(_VERSION):
        raise ValueError(f"{path} has version {version}; this release reads {_VERSION}")
    return saved.get("call")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _aside(work: Callable[[], Any]) -> Any:
    """Runs it out of sight of the program's hooks and modes, and of the comparison itself."""
    if getattr(_state, "is_aside", False):
        return None
    with contextlib.ExitStack() as stack:
        _state.is_aside = True
        stack.callback(setattr, _state, "is_aside", False)
        device = torch.get_device_module(_backend.name)
        stack.callback(device.set_sync_debug_mode, device.get_sync_debug_mode())
        device.set_sync_debug_mode(0)
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(torch._C._DisableFuncTorch())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if torch._C._autograd._top_saved_tensors_default_hooks(False):
            stack.enter_context(plain_saving())
        return work()


def _to_cpu(tree: Any) -> Any:
    """Whole storages cross as they are, so no kernel of the device takes part."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, Mover(_CPU, source=_backend.name)(tree))


def _where() -> str:
    # A backward may run on a thread of autograd's own, while the main one waits in backward().
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = [*traceback.extract_stack(main), *traceback.extract_stack()]
    site = min(reversed(frames), key=lambda frame: sites.rank(frame.filename))
    line = f"at {site.filename}:{site.lineno}" + (f": {site.line}" if site.line else "")
    node = torch._C._current_autograd_node()
    return line if node is None else f"{line}, in {node.name()}"


def _save(call: Call) -> str:
    """Writes a new file, whole or not at all, and says what to do with it."""
    folder = "." if os.access(".", os.W_OK) else None
    contents = io.BytesIO()
    torch.save({"format": _FORMAT, "version": _VERSION, "call": vars(call)}, contents)
    stem = call.op.partition("::")[2]
    descriptor, path = tempfile.mkstemp(".pt", f"{_backend.name}-{stem}-", folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents.getbuffer())
    except OSError as error:
        os.unlink(path)
        return f"the call could not be saved: {error.strerror}"
    shown = os.path.basename(path) if folder else path
    return f"replay it with: python -m {_backend.package.module} replay {shown}"


@functools.cache
def _say_once(message: str) -> None:
    print(message, file=sys.stderr)
