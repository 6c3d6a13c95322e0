"""Prints a training step's time with the sanitizer / without; fails if over the target."""

import statistics
import sys

from timing import Step, repeats_for, time_round
from workloads import cnn, language_model, mlp

import torch_mydev

TARGET = 1.5


def ratio(step: Step) -> float:
    repeats = repeats_for(step, 0.1)
    off, on = [], []
    for _ in range(15):
        off.append(time_round(step, repeats))
        with torch_mydev.sanitize():
            on.append(time_round(step, repeats))
    return statistics.median(on) / statistics.median(off)


def main() -> int:
    ratios = {make.__name__: ratio(make("mydev")) for make in (mlp, cnn, language_model)}
    for name, value in ratios.items():
        print(f"{name:<16}{value:.2f}, target {TARGET}")
    return int(max(ratios.values()) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
