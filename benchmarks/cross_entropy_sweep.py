"""Cross-entropy over many shapes: none may take over 1.2 of the CPU's time, and cost is linear."""

import sys

import torch
import torch.nn.functional as F
from timing import Step, in_turns

import torch_mydev  # noqa: F401

MOST_RATIO = 1.2
MOST_GROWTH = 12  # At ten times the size.
MOST_ELEMENTS = 1 << 24

CLASSES = (2, 3, 10, 17, 100, 1000, 4099, 32000, 256000)
ROWS = (1, 7, 64, 1023, 65536)
IMAGES = ((1, 2, 5, 7), (4, 21, 65, 65), (2, 150, 64, 64), (8, 3, 256, 256), (64, 1000, 3))


def make(shape: tuple[int, ...], probabilities: bool, device: str) -> Step:
    logits = torch.randn(shape).to(device).requires_grad_()
    indices = torch.randint(shape[1], (shape[0], *shape[2:]))
    target = (torch.randn(shape).softmax(1) if probabilities else indices).to(device)
    return lambda: torch.autograd.grad(F.cross_entropy(logits, target), logits)


def ratio(shape: tuple[int, ...], probabilities: bool) -> float:
    steps = {device: make(shape, probabilities, device) for device in ("mydev", "cpu")}
    times = in_turns(steps, rounds=7, seconds=0.015)
    return times["mydev"] / times["cpu"]


def peak_bytes(step: Step) -> int:
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    step()
    return torch.accelerator.max_memory_allocated() - before


def growth(small: tuple[int, int], large: tuple[int, int]) -> tuple[float, float]:
    steps = {"small": make(small, False, "mydev"), "large": make(large, False, "mydev")}
    times = in_turns(steps, rounds=7)
    return times["large"] / times["small"], peak_bytes(steps["large"]) / peak_bytes(steps["small"])


def main() -> int:
    shapes = [(n, c) for n in ROWS for c in CLASSES if n * c <= MOST_ELEMENTS] + list(IMAGES)
    print(f"{'shape':<22}{'indices':>8}{'probabilities':>15}")
    ratios = []
    for shape in shapes:
        ratios += [ratio(shape, False), ratio(shape, True)]
        print(f"{shape!s:<22}{ratios[-2]:>8.2f}{ratios[-1]:>15.2f}", flush=True)
    print(f"the worst of {len(ratios)} is {max(ratios):.2f}; the target is {MOST_RATIO}")

    # The smaller is too large for the caches too.
    factors = {
        "rows": growth((512, 32000), (5120, 32000)),
        "classes": growth((640, 25600), (640, 256000)),
    }
    for name, (time, memory) in factors.items():
        print(f"ten times the {name}: {time:.1f} times the time, {memory:.1f} times the memory")
    return int(max(ratios) > MOST_RATIO or max(map(max, factors.values())) > MOST_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
