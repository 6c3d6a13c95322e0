"""`mydev fit` against the figures of real GPUs in figures.csv. Arguments choose workloads."""

import csv
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import layers
import record

# The most that allocated memory may be off for a layer and for a model, and reserved memory.
LAYER, MODEL, RESERVED = 0.01, 0.02, 0.05


def compare(row: dict[str, str]) -> tuple[str, bool]:
    options = ["--gpu", row["gpu"], "--steps", "1000"]
    options += ["--world-size", row["ranks"]] if row["ranks"] != "1" else []
    command = ["-m", "torch_mydev", "fit", *options, record.__file__, row["workload"], row["size"]]
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)
    if not done.stdout:
        sys.exit(done.stderr)
    (ours,) = csv.DictReader(done.stdout.splitlines()[-1:], list(row))
    targets = {
        "allocated": LAYER if hasattr(layers, row["workload"]) else MODEL,
        "reserved": RESERVED,
    }
    line = "{workload:<26}{size:>7}{ranks:>3}  {gpu:<10}".format_map(row)
    line += "held out" if row["held_out"] == "yes" else " " * 8
    is_met = True
    for kind, target in targets.items():
        if row[kind]:
            error = int(ours[kind]) / int(row[kind]) - 1
            is_met &= abs(error) <= target
            line += f"  {kind} {int(ours[kind]) / 2**20:9.2f} of {int(row[kind]) / 2**20:9.2f} MiB"
            line += f" {error:+7.2%}"
    return line + ("" if is_met else "  missed"), is_met


if __name__ == "__main__":
    rows = [row for row in record.rows() if row["workload"] in sys.argv[1:] or not sys.argv[1:]]
    met = 0
    with ThreadPoolExecutor(2) as pool:
        for line, is_met in pool.map(compare, rows):
            print(line, flush=True)
            met += is_met
    print(f"{met} of {len(rows)} meet their targets")
