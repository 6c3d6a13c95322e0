"""A complete PyTorch accelerator that needs no hardware.

Importing this package makes `torch.device("mydev")` and `torch.mydev` work. With
`MYDEV_ACTIVATE=0` it waits for `activate()`.
"""

from _torch_mydev_entry import read_flag as _read_flag
from torch_mydev._activation import activate

__version__ = "0.1.0"
__all__ = ["activate"]

if _read_flag("MYDEV_ACTIVATE", default=True):
    activate()
