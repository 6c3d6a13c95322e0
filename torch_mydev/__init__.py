"""A complete PyTorch accelerator that needs no hardware.

Importing this package makes `torch.device("mydev")` and `torch.mydev` work. With
`MYDEV_ACTIVATE=0` it waits for `activate()`.
"""

from typing import TYPE_CHECKING

import _torch_mydev_entry as _entry
from torch_mydev import autograd, nn, ops
from torch_mydev._activation import activate
from torch_mydev._checking.sanitizer import SanitizerError, sanitize

__version__ = "0.1.0"
__all__ = ["SanitizerError", "activate", "autograd", "census", "nn", "ops", "sanitize"]

if TYPE_CHECKING:
    from torch_mydev._porting.census import census
else:

    def __getattr__(name: str) -> object:
        if name != "census":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from torch_mydev._porting.census import census

        return census


# The command activates once it has read its arguments, and reports a failure in one line.
if not _entry.is_command() and _entry.read_flag("MYDEV_ACTIVATE", default=True):
    activate()
