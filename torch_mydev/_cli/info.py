"""`mydev info`: what is installed, and the devices."""

from __future__ import annotations

import argparse
import platform

import torch

import torch_mydev
from torch_mydev import _extension


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    commands.add_parser("info", help="show versions, the driver and the devices").set_defaults(
        run=run
    )


def run(arguments: argparse.Namespace) -> int:
    from torch_mydev import _C

    rows = {
        "torch-mydev": torch_mydev.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "build": _extension.load(),
        "driver": "{} (ABI {}.{})".format(_C.driver_name(), *_C.ABI_VERSION),
        "threads": torch.get_num_threads(),
    }
    for index in range(_C.device_count()):
        rows[f"mydev:{index}"] = (
            f"{_C.device_name(index)}, {_C.total_memory(index) / 2**30:.2f} GiB"
        )
    for label, value in rows.items():
        print(f"{label:<13}{value}")
    return 0
