"""Makes a function an op of torch's, which torch.compile and torch.export take whole.

torch.library.custom_op would do, but its first call imports the compiler.
"""

from collections.abc import Callable
from typing import Any

import torch

_NAMESPACE = "torch_mydev"
_library = torch.library.Library(_NAMESPACE, "FRAGMENT")


def define(kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """The op has the kernel's name and annotations. `fake` gives results of the right shapes."""
    name = kernel.__name__.lstrip("_")
    schema = torch.library.infer_schema(kernel, mutates_args=(), op_name=name)
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_NAMESPACE}::{name}", fake, lib=_library)
    return getattr(getattr(torch.ops, _NAMESPACE), name).default


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    once = torch.autograd.function.once_differentiable(backward)
    torch.library.register_autograd(op, once, setup_context=save, lib=_library)
