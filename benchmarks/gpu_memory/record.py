"""Records peak memory on a CUDA GPU, as rows for figures.csv. It needs nothing of torch-mydev.

    python record.py >> figures.csv      # Every workload and size of the table, on this card.
    python record.py swiglu 2048         # One.

Each runs in a process of its own. One that fails, as when the card is too small, gets no row.
"""

import csv
import os
import subprocess
import sys
from pathlib import Path

import layers
import models
import torch

TABLE = Path(__file__).with_name("figures.csv")


def rows() -> list[dict[str, str]]:
    with TABLE.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def record(workload: str, size: int) -> None:
    is_layer = hasattr(layers, workload)
    work = getattr(layers if is_layer else models, workload)(size)
    if is_layer:
        work()  # The round that counts adds to gradients that exist.
    torch.cuda.reset_peak_memory_stats()
    work()
    peaks = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    ranks, card = os.environ.get("WORLD_SIZE", 1), torch.cuda.get_device_name()
    row = workload, size, ranks, card, *peaks, "yes", f"record.py on torch {torch.__version__}"
    if os.environ.get("RANK", "0") == "0":
        csv.writer(sys.stdout, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    if len(sys.argv) == 3:
        record(sys.argv[1], int(sys.argv[2]))
    elif len(sys.argv) == 1:
        for case in dict.fromkeys((r["workload"], r["size"]) for r in rows() if r["ranks"] == "1"):
            subprocess.run([sys.executable, __file__, *case], check=False)
    else:
        sys.exit(__doc__)
