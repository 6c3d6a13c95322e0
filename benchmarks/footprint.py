"""What the device costs beside time in ops: the import, and memory that is reserved but unused."""

import gc
import random
import statistics
import subprocess
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
import workloads
from timing import Step

import torch_mydev  # noqa: F401

MOST_IMPORT, MOST_RESERVED = 0.1, 1.25

TIME_IMPORTS = """
from time import perf_counter as now
start = now(); import torch; middle = now(); import torch_mydev
print((now() - middle) / (middle - start))
"""


def varying_lengths(device: str) -> Step:
    model, lengths = workloads.transformer().to(device), random.Random(0)

    def loss() -> torch.Tensor:
        tokens = torch.randint(workloads.VOCABULARY, (8, lengths.randint(16, 160)), device=device)
        return F.cross_entropy(model(tokens), tokens.flatten())

    return workloads.training(model, loss)


def peaks(make: Callable[[str], Step], steps: int) -> tuple[int, int]:
    gc.collect()
    torch.accelerator.empty_cache()
    torch.accelerator.reset_peak_memory_stats()
    step = make("mydev")
    for _ in range(steps):
        step()
    return torch.accelerator.max_memory_reserved(), torch.accelerator.max_memory_allocated()


def main() -> int:
    command = [sys.executable, "-c", TIME_IMPORTS]
    added = statistics.median(float(subprocess.check_output(command)) for _ in range(5))
    print(f"import torch_mydev / import torch: {added:.3f}, target {MOST_IMPORT}")
    missed = added > MOST_IMPORT
    for make, steps in (
        (workloads.mlp, 5),
        (workloads.cnn, 5),
        (workloads.language_model, 4),
        (workloads.fine_tuning, 3),
        (varying_lengths, 40),
    ):
        reserved, allocated = peaks(make, steps)
        missed |= reserved > MOST_RESERVED * allocated
        print(
            f"{make.__name__}: peak reserved / allocated {reserved / allocated:.2f} "
            f"({reserved / 2**20:.0f} / {allocated / 2**20:.0f} MiB), target {MOST_RESERVED}"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
