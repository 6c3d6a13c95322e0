"""Another vendor's backend on its first day: it can allocate and copy, and no more."""

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("toy")
library = torch.library.Library("aten", "IMPL")
contents = {}


def empty(size, *args, dtype=None, **kwargs):
    tensor = torch._C._acc.create_empty_tensor(size, dtype or torch.float32)
    contents[tensor.untyped_storage()._cdata] = torch.empty(size, dtype=tensor.dtype)
    return tensor


def on_host(tensor):
    return tensor if tensor.is_cpu else contents[tensor.untyped_storage()._cdata]


def copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


library.impl("empty.memory_format", empty, "PrivateUse1")
library.impl("empty_strided", empty, "PrivateUse1")
library.impl("_copy_from", copy_from, "PrivateUse1")
