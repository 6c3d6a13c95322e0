"""The time and RAM of `mydev fit` for an 8-billion-parameter Llama; fails if over the targets.

Beside each is its ratio to a run that only imports the same libraries.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

SECONDS, GIB = 120, 4
SCRIPT = Path(__file__).resolve().parents[1] / "examples/train_llama.py"


def measure(*arguments: object) -> tuple[float, float]:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


if __name__ == "__main__":
    imports = measure("-c", "from transformers import LlamaForCausalLM")
    seconds, gib = measure("-m", "torch_mydev", "fit", "--gpu", "h200", SCRIPT)
    print(f"{seconds:.1f} s ({seconds / imports[0]:.2f} x the imports; target {SECONDS} s)")
    print(f"{gib:.2f} GiB ({gib / imports[1]:.2f} x the imports; target {GIB} GiB)")
    sys.exit(seconds > SECONDS or gib > GIB)
