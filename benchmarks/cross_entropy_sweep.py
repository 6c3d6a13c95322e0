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


FORMS = ("indices", "probabilities", "weighted", "bfloat16")


def make(shape: tuple[int, ...], form: str, device: str) -> Step:
    dtype = torch.bfloat16 if form == "bfloat16" else torch.float32
    logits = torch.randn(shape).to(device, dtype).requires_grad_()
    indices = torch.randint(shape[1], (shape[0], *shape[2:]))
    target = (torch.randn(shape).softmax(1) if form == "probabilities" else indices).to(device)
    weight, smoothing = (torch.rand(shape[1]).to(device), 0.1) if form == "weighted" else (None, 0)
    return lambda: torch.autograd.grad(
        F.cross_entropy(logits, target, weight, label_smoothing=smoothing), logits
    )


def ratio(shape: tuple[int, ...], form: str) -> float:
    steps = {device: make(shape, form, device) for device in ("mydev", "cpu")}
    times = in_turns(steps, seconds=0.015)
    return times["mydev"] / times["cpu"]


def peak_bytes(step: Step) -> int:
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    step()
    return torch.accelerator.max_memory_allocated() - before


def growth(small: tuple[int, int], large: tuple[int, int]) -> tuple[float, float]:
    steps = {"small": make(small, "indices", "mydev"), "large": make(large, "indices", "mydev")}
    times = in_turns(steps, rounds=7)
    return times["large"] / times["small"], peak_bytes(steps["large"]) / peak_bytes(steps["small"])


def main() -> int:
    shapes = [(n, c) for n in ROWS for c in CLASSES if n * c <= MOST_ELEMENTS] + list(IMAGES)
    print(f"{'shape':<22}", *(f"{form:>14}" for form in FORMS))
    ratios = []
    for shape in shapes:
        ratios += [ratio(shape, form) for form in FORMS]
        print(f"{shape!s:<22}", *(f"{r:>14.2f}" for r in ratios[-len(FORMS) :]), flush=True)
    over = sum(r > MOST_RATIO for r in ratios)
    print(f"{over} of {len(ratios)} are over {MOST_RATIO}; the worst is {max(ratios):.2f}")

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
