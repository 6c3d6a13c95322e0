"""Prints device time / CPU eager time for each workload, and fails if a target is missed.

docs/performance.md explains the method and the three baselines.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import torch
from workloads import WORKLOADS, Step, Workload

ROUNDS = 15
ROUND_SECONDS = 0.1


def time_round(step: Step, device: str, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / repeats


def measure(workload: Workload, devices: list[str]) -> dict[str, float]:
    """Median seconds a step. The devices take turns, so that drift hits them alike."""
    steps, repeats = {}, {}
    for device in devices:
        torch.manual_seed(0)
        steps[device] = workload.make(device)
        time_round(steps[device], device, 3)
        repeats[device] = max(1, int(ROUND_SECONDS / time_round(steps[device], device, 3)))
    rounds = [{d: time_round(steps[d], d, repeats[d]) for d in devices} for _ in range(ROUNDS)]
    return {device: statistics.median(times[device] for times in rounds) for device in devices}


def measure_in_child(
    workload: Workload, devices: list[str], **environment: str
) -> dict[str, float]:
    command = [sys.executable, __file__, "--child", workload.name, *devices]
    times: dict[str, float] = json.loads(
        subprocess.check_output(command, env=os.environ | environment)
    )
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-k", default="", metavar="TEXT", help="only workloads with this in the name"
    )
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, *devices = arguments.child
        if "mydev" in devices:
            import torch_mydev  # noqa: F401
        print(json.dumps(measure(next(w for w in WORKLOADS if w.name == name), devices)))
        return 0

    chosen = [workload for workload in WORKLOADS if arguments.k.lower() in workload.name.lower()]
    if not chosen:
        parser.error(f"no workload has {arguments.k!r} in its name")
    row = "{:<39}{:>11}{:>11}{:>7}{:>8}{:>12}{:>11}  {}".format
    print(row("", "mydev, ms", "CPU, ms", "ratio", "target", "huge pages", "CPU alone", ""))
    missed = False
    for workload in chosen:
        stock = measure_in_child(workload, ["mydev", "cpu"])
        huge = measure_in_child(workload, ["mydev", "cpu"], THP_MEM_ALLOC_ENABLE="1")
        alone = measure_in_child(workload, ["cpu"])
        ratio = stock["mydev"] / stock["cpu"]
        over = workload.target is not None and ratio > workload.target
        missed |= over
        cells = [f"{stock[device] * 1e3:.4g}" for device in ("mydev", "cpu")]
        cells += [f"{ratio:.2f}", str(workload.target or "")]
        cells += [f"{huge['mydev'] / huge['cpu']:.2f}", f"{stock['mydev'] / alone['cpu']:.2f}"]
        print(row(workload.name, *cells, "MISSED" if over else ""), flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
