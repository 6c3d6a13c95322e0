"""mydev as a device that declares few dtypes, and refuses to make a tensor of any other."""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torch_mydev  # noqa: F401

FEW = {torch.float32, torch.int64, torch.int32, torch.uint8, torch.bool}


@contextlib.contextmanager
def only(dtypes, capability=None):
    """`capability` stands for torch's call. The default declares the dtypes truthfully."""

    def admit(dtype):
        if dtype not in dtypes:
            raise TypeError(f"mydev:0 does not support {str(dtype).removeprefix('torch.')}")

    class Results(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **kwargs or {})
            for leaf in tree_leaves(results):
                if isinstance(leaf, torch.Tensor) and leaf.device.type == "mydev":
                    admit(leaf.dtype)
            return results

    # A mode does not see what torch.tensor() and composite kernels allocate.
    def guard(library, name):
        kernel = torch.library.get_kernel(f"aten::{name}", "PrivateUse1")

        def allocate(keys, *args, **kwargs):
            admit(kwargs.get("dtype") or torch.get_default_dtype())
            return kernel.call_boxed(keys, *args, **kwargs)

        library.impl(name, allocate, "PrivateUse1", with_keyset=True, allow_override=True)

    capability = capability or (lambda device: {"supported_dtypes": set(dtypes)})
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(torch.accelerator, "get_device_capability", capability),
        Results(),
    ):
        guard(library, "empty.memory_format")
        guard(library, "empty_strided")
        yield
