"""What generated code calls."""

import functools
import warnings

from torch_mydev import _C, _backend
from torch_mydev._C import empty_strided, launch_compiled

__all__ = ["empty_strided", "launch_compiled", "note_staging"]


@functools.cache
def note_staging() -> None:
    if not _C.has_mapping():
        warnings.warn(
            f"{_backend.name}: the driver {_C.driver_name()} does not map memory into the host, "
            "so each kernel of torch.compile runs on the CPU, on copies of its tensors",
            stacklevel=1,
        )
