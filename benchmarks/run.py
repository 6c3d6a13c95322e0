"""Prints device time / CPU eager time for each workload, and fails if a target is missed.

docs/performance.md explains the method and the baselines.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from timing import in_turns
from workloads import WORKLOADS, Workload

CHART = Path(__file__).parents[1] / "docs/plots/speed.png"
ONLY_AVX2 = {"MYDEV_HOST_ISA": "avx2", "ATEN_CPU_CAPABILITY": "avx2"}
ONLY_AVX2 |= {"MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
Times = dict[str, float]


def measure(workload: Workload, sides: list[str]) -> Times:
    if "mydev" in sides:
        import torch_mydev  # noqa: F401
    steps = {}
    for side in sides:
        torch.manual_seed(0)
        steps[side] = workload.others[side]() if side in workload.others else workload.make(side)
    return in_turns(steps)


def in_child(workload: Workload, *sides: str, **environment: str) -> Times:
    command = [sys.executable, __file__, "--child", workload.name, *sides]
    times: Times = json.loads(subprocess.check_output(command, env=os.environ | environment))
    return times


def ratios(workload: Workload, is_quick: bool) -> dict[str, float]:
    stock = in_child(workload, "mydev", "cpu", *workload.others)
    found = {"ms": stock["mydev"] * 1e3, "ratio": stock["mydev"] / stock["cpu"]}
    found |= {name: stock[name] / stock["cpu"] for name in workload.others}
    if is_quick:
        return found
    huge = in_child(workload, "mydev", "cpu", THP_MEM_ALLOC_ENABLE="1")
    found["huge pages"] = huge["mydev"] / huge["cpu"]
    found["CPU alone"] = stock["mydev"] / in_child(workload, "cpu")["cpu"]
    if workload.has_own_kernels and torch.backends.cpu.get_cpu_capability() == "AVX512":
        avx2 = in_child(workload, "mydev", "cpu", **ONLY_AVX2)
        found["AVX2"] = avx2["mydev"] / avx2["cpu"]
    return found


def draw(rows: list[tuple[Workload, dict[str, float]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.33 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [workload.name for workload, _ in rows]
    bars = axes.barh(names, [found["ratio"] for _, found in rows], color="#8fb8de", label="mydev")
    axes.bar_label(bars, fmt="%.2f", label_type="center", fontsize=8)
    huge = [found["huge pages"] for _, found in rows]
    axes.scatter(huge, names, color="#1f4e79", s=14, label="if the CPU has huge pages", zorder=3)
    targets = [workload.target for workload, _ in rows]
    axes.scatter(targets, names, color="#c0392b", marker="|", s=150, label="target", zorder=3)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("device time ÷ CPU time; lower is better")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(CHART, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="TEXT", help="only names with this in them")
    parser.add_argument("--quick", action="store_true", help="only the stock CPU as a baseline")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, *sides = arguments.child
        print(json.dumps(measure(next(w for w in WORKLOADS if w.name == name), sides)))
        return 0

    chosen = [workload for workload in WORKLOADS if arguments.k.lower() in workload.name.lower()]
    if not chosen:
        parser.error(f"no workload has {arguments.k!r} in its name")
    columns = ("ratio", "target", "huge pages", "CPU alone", "AVX2", "compiled CPU", "floor")
    print(f"{'':<39}{'mydev, ms':>10}", *(f"{name:>7}" for name in columns), sep="  ")
    rows, missed = [], False
    for workload in chosen:
        found = ratios(workload, arguments.quick)
        rows.append((workload, found))
        is_over = workload.target is not None and found["ratio"] > workload.target
        missed |= is_over
        texts = {name: f"{value:.3f}" for name, value in found.items()}
        texts["target"] = str(workload.target or "")
        cells = [texts.get(name, "").rjust(max(7, len(name))) for name in columns]
        line = f"{workload.name:<39}{found['ms']:>10.4g}"
        print(line, *cells, "MISSED" if is_over else "", sep="  ", flush=True)
    if chosen == WORKLOADS and not arguments.quick:
        draw(rows)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
