"""Prints device time / the rival's time for whole models, and fails if a target is missed.

docs/performance.md explains the rival, the floor and the method.
"""

import argparse
import ctypes.util
import math
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from model_zoo import ROWS, Row
from timing import Step, repeats_for, time_round
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

CHART = Path(__file__).parents[1] / "docs/plots/speed.png"
SIZES = ("small", "large")
Found = dict[tuple[str, str], tuple[float, float]]  # By row and size: the ratio and the floor.


def convolution_backward_flops(
    grad: Any, input: Any, weight: Any, *options: Any, **more: Any
) -> int:
    """From shapes. torch's own formula leaves the groups out."""
    *_, transposed, _, _, wanted = options
    windows = input if transposed else grad
    return 2 * math.prod(windows) * math.prod(weight[1:]) * sum(wanted[:2])


def flops(step: Step) -> int:
    """The counter knows no fused kernel of the CPU's, so they are off."""
    unfused = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    formulas = {torch.ops.aten.convolution_backward: convolution_backward_flops}
    counter = FlopCounterMode(display=False, custom_mapping=formulas)
    with unfused, sdpa_kernel(SDPBackend.MATH), counter:
        step()
    return counter.get_total_flops()


def best_rate(device: str) -> float:
    """Of a large float32 product, in flops per second."""
    a = torch.randn(1536, 1536).to(device)
    return 2 * len(a) ** 3 / min(time_round(lambda: a @ a, 1) for _ in range(8))


def serve(device: str) -> None:
    """Answers each line with a number. The rival's process never imports torch-mydev."""
    if device != "cpu":
        import torch_mydev  # noqa: F401
    transformers.logging.set_verbosity_error()
    for line in sys.stdin:
        match line.strip().split("/"):
            case ["load", name, size]:
                torch.manual_seed(0)
                step = getattr(next(row for row in ROWS if row.name == name), size)(device)
                answer = repeats = repeats_for(step, 0.2)
            case ["time"]:
                answer = time_round(step, repeats)
            case ["flops"]:
                answer = flops(step)
            case _:
                answer = best_rate(device)
        print(answer, flush=True)


def ask(side: subprocess.Popen[str], question: str) -> float:
    assert side.stdin and side.stdout
    time.sleep(0.02)  # The last side's threads spin for a while.
    print(question, file=side.stdin, flush=True)
    return float(side.stdout.readline())


def start_sides(stack: ExitStack) -> list[subprocess.Popen[str]]:
    """The device, stock torch, and stock torch with tcmalloc and huge pages."""
    tcmalloc = ctypes.util.find_library("tcmalloc_minimal") or ctypes.util.find_library("tcmalloc")
    if tcmalloc is None:
        sys.exit("The rival needs tcmalloc, such as Debian's libtcmalloc-minimal4.")
    tuned = {"LD_PRELOAD": tcmalloc, "THP_MEM_ALLOC_ENABLE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, __file__, "--serve"]
    return [
        stack.enter_context(subprocess.Popen([*command, device], env=os.environ | more, **pipes))
        for device, more in (("mydev", {}), ("cpu", {}), ("cpu", tuned))
    ]


def measure(sides: list[subprocess.Popen[str]], row: Row, size: str) -> list[float]:
    """Each side's seconds. They take turns, so that drift hits them alike.

    A shared machine only ever adds time, so it is the lower quartile of the rounds.
    """
    for side in sides:
        ask(side, f"load/{row.name}/{size}")
    rounds: list[list[float]] = []
    deadline = time.perf_counter() + 8  # Slow steps get fewer rounds.
    while len(rounds) < 13 and (len(rounds) < 5 or time.perf_counter() < deadline):
        rounds.append([ask(side, "time") for side in sides])
    return [
        statistics.quantiles(times, method="inclusive")[0] for times in zip(*rounds, strict=True)
    ]


def draw(found: Found) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.42 * len(ROWS)), layout="constrained")
    axes = figure.subplots()
    for size, shift, color in zip(SIZES, (-0.2, 0.2), ("#8fb8de", "#4a86b8"), strict=True):
        places = [index + shift for index in range(len(ROWS))]
        ratios, floors = zip(*(found[row.name, size] for row in ROWS), strict=True)
        bars = axes.barh(places, ratios, 0.38, color=color, label=f"{size} model")
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
        axes.scatter(floors, places, color="black", marker="|", zorder=3)
    axes.scatter([], [], color="black", marker="|", label="floor")
    axes.set_yticks(range(len(ROWS)), [row.name for row in ROWS])
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("device time ÷ the rival's time; lower is better")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(CHART, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="TEXT", help="only names with this in them")
    parser.add_argument("--size", choices=SIZES, help="only this size")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.serve)
        return 0
    chosen = [row for row in ROWS if arguments.k.lower() in row.name.lower()]
    if not chosen:
        parser.error(f"no model has {arguments.k!r} in its name")

    found: Found = {}
    missed = False
    with ExitStack() as stack:
        sides = start_sides(stack)
        rate = max(ask(side, "rate") for side in sides)
        print(f"The best mm rate is {rate / 1e9:.0f} GFLOP/s. The floor is ÷ the rival's time too.")
        print(f"{'':<33}mydev, ms  stock, ms  tuned, ms   ratio  target   floor")
        for row in chosen:
            for size in [arguments.size] if arguments.size else SIZES:
                times = measure(sides, row, size)
                rival = min(times[1:])
                ratio, floor = times[0] / rival, ask(sides[1], "flops") / rate / rival
                found[row.name, size] = ratio, floor
                missed |= ratio > row.target
                cells = [f"{seconds * 1e3:>11.4g}" for seconds in times]
                cells += [f"{number:>8.2f}" for number in (ratio, row.target, floor)]
                mark = "  MISSED" if ratio > row.target else ""
                print(f"{row.name:<26}{size}", *cells, mark, sep="", flush=True)
    if len(found) == len(ROWS) * len(SIZES):
        draw(found)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
