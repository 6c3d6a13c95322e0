"""The dry run in the program's own process."""

import functools
from typing import Any

from _torch_mydev_entry import read_setting
from torch_mydev import _C
from torch_mydev._backend.gpus import Gpu
from torch_mydev._compat import patches
from torch_mydev._tools.checking import figures, sites
from torch_mydev._tools.fit import cards, ending, files, ledger, ranks, roles, steps


def start(folder: str, gpu: Gpu) -> None:
    sites.track()
    # A capacity that the user gives is the cache's own.
    _C.start_dry_run(0 if read_setting("MYDEV_MEMORY") else cards.context_of(gpu), steps.look_in)
    ending.writers.append(figures.Writer(folder, _gather))
    for part in (roles, steps, files, ranks, cards):
        patches.apply(part.install)
        patches.require(part.install)


@functools.cache
def _gather() -> dict[str, Any]:
    roles.label_what_is_left()
    why = ending.why | {"steps": len(steps.ends)}
    return ledger.analyse(roles.labels, steps.ends) | {"ending": why}
