"""mydev with bugs that real backends have had, each modelled on a public report.

`BUGS` holds them by name, and `with bug.planted():` installs one for a while. PLANTED=a,b or
PLANTED=all in the environment installs those for good, on import.
"""

import os

import torch_mydev  # noqa: F401

from . import channels, layouts, precision, sizes, tiles, values  # noqa: F401
from .planting import BUGS, Bug, plant_for_good

__all__ = ["BUGS", "Bug"]

plant_for_good(os.environ.get("PLANTED", ""))
