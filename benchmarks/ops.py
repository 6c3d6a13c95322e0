"""Prints device time / CPU eager time for single ops and small steps; fails on a missed target.

docs/performance.md explains the method and the baselines.
"""

import argparse
import json
import os
import subprocess
import sys

import torch
from timing import in_turns
from workloads import WORKLOADS, Workload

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
    return found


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
    columns = ("ratio", "target", "huge pages", "compiled CPU", "floor")
    print(f"{'':<39}{'mydev, ms':>10}", *(f"{name:>7}" for name in columns), sep="  ")
    missed = False
    for workload in chosen:
        found = ratios(workload, arguments.quick)
        is_over = workload.target is not None and found["ratio"] > workload.target
        missed |= is_over
        texts = {name: f"{value:.3f}" for name, value in found.items()}
        texts["target"] = str(workload.target or "")
        cells = [texts.get(name, "").rjust(max(7, len(name))) for name in columns]
        line = f"{workload.name:<39}{found['ms']:>10.4g}"
        print(line, *cells, "MISSED" if is_over else "", sep="  ", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
