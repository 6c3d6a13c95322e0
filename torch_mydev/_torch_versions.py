"""All that the package does differently from one release of torch to another.

The same for C++ is csrc/runtime/torch_versions.h.
"""

import sys

import torch

# 2.16 has no torch.jit.load.
JIT_LOADERS = ["load"] if hasattr(torch.jit, "load") else []


def have_inductor_look_for_backends_again() -> None:
    """Before 2.15, it looks once and caches the call."""
    inductor = sys.modules.get("torch._inductor.codegen.common")
    if inductor and hasattr(inductor.init_backend_registration, "cache_clear"):
        inductor.init_backend_registration.cache_clear()
