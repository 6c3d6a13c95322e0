"""Which blocks hold parameters, gradients and optimizer state. The ledger tells the other roles."""

import gc
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook as before_forward
from torch.optim.optimizer import register_optimizer_step_post_hook as after_step
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from torch_mydev import _C

# By a block's device and serial.
labels: dict[tuple[int, int], str] = {}
parameter_dtypes: set[torch.dtype] = set()
on_forward: list[Callable[[], None]] = []
_seen: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()


def install(device_type: str) -> None:
    before_forward(_label_module)
    after_step(_label_optimizer)
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")


def label_what_is_left() -> None:
    _label_parameters(x for x in gc.get_objects() if issubclass(type(x), torch.nn.Parameter))


def _label_module(module: torch.nn.Module, args: Any) -> None:
    """At each call, since FSDP gathers a module's parameters anew."""
    if torch.compiler.is_compiling():
        return
    if id(module) in _seen:
        _label("parameters", module._parameters.values())
    else:
        _seen[id(module)] = module
        _label_parameters(module.parameters())
        _label("other", module.buffers())
    for watch in on_forward:
        watch()


@torch._disable_dynamo
def _label_optimizer(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    _label("optimizer state", tree_leaves(list(optimizer.state.values())))
    _label_parameters(p for group in optimizer.param_groups for p in group["params"])


def _label_parameters(parameters: Iterable[torch.Tensor]) -> None:
    with torch._C.DisableTorchFunction():
        parameters = list(parameters)
        parameter_dtypes.update(p.dtype for p in parameters)
        _label("gradients", (p.grad for p in parameters if p.is_leaf))
    _label("parameters", parameters)


def _label(role: str, values: Iterable[object]) -> None:
    labels.update(dict.fromkeys(_C.blocks_under(list(plain_tensors(values))), role))


def plain_tensors(values: Iterable[object]) -> Iterator[torch.Tensor]:
    """Also those within a subclass, such as DTensor."""
    for value in values:
        if is_traceable_wrapper_subclass(value):
            yield from plain_tensors(getattr(value, n) for n in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Tensor):
            yield value
