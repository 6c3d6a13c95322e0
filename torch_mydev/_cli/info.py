"""`mydev info`: what is installed, and the devices."""

from __future__ import annotations

import argparse
import platform
import textwrap

import torch

import torch_mydev
from torch_mydev import _backend
from torch_mydev._backend import build, settings
from torch_mydev._compat import patches
from torch_mydev._compat.patch_list import PATCHES


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    commands.add_parser(
        "info", help="show versions, the driver, the devices and the patches"
    ).set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from torch_mydev import _C

    rows = {
        "torch-mydev": torch_mydev.__version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "build": build.folder(),
        "driver": "{} (ABI {}.{})".format(_C.driver_name(), *_C.driver_version()),
        "threads": torch.get_num_threads(),
    }
    if gpu := settings.read().gpu:
        capability = ", compute capability {}.{}".format(*gpu.capability)
        rows["gpu"] = gpu.name + (capability if gpu.kind == "cuda" else "")
    for index in range(_C.device_count()):
        rows[f"{_backend.name}:{index}"] = (
            f"{_C.device_name(index)}, {_C.total_memory(index) / 2**30:.2f} GiB"
        )
    for label, value in rows.items():
        print(f"{label:<12} {value}")
    print("\npatches")
    for patch in PATCHES:
        failure = patches.outcomes.get(patch)
        state = f"NOT APPLIED: {failure}" if failure else f"at {patch.when}"
        print(f"  {patch.feature} ({patch.source}; {state}; torch: {patch.releases})")
        for text in (patch.why, ", ".join([*patch.replaces, *patch.needs, *patch.also])):
            for line in textwrap.wrap(text, 94, break_long_words=False):
                print(f"      {line}")
    return 0
