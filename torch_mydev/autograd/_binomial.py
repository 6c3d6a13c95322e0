"""Where to put checkpoints (Griewank and Walther, "Algorithm 799: Revolve", 2000).

With s checkpoints, and each step repeated at most r times, comb(s + r, s) steps can be reversed.
"""

from math import comb


def next_checkpoint(steps: int, checkpoints: int) -> int:
    """How far to advance from a checkpoint that has `steps` (2 or more) to reverse after it.

    `checkpoints` counts that one and those that are free.
    """
    if checkpoints == 1:
        return steps - 1
    repeats = 1
    while comb(checkpoints + repeats, checkpoints) < steps:
        repeats += 1
    # The steps before the new checkpoint get one repeat fewer, and those after it one checkpoint.
    most_before = comb(checkpoints + repeats - 1, checkpoints)
    least_after = comb(checkpoints + repeats - 2, checkpoints - 1)
    return max(1, min(most_before, steps - least_after))
