"""A few calls that stand for many."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch


def varied(trees: Sequence[Any]) -> Iterator[int]:
    """Their numbers. Each next one has the most ranks and options, and then pairs of them, that
    none before it had."""
    left = {}
    for number, tree in enumerate(trees):
        found = list(_features(tree, ()))
        if all(value != "empty" for _, value in found):
            # The rank of the first tensor often chooses the kernel.
            pairs = {*itertools.pairwise(found), *itertools.product(found[:1], found[1:])}
            left[number] = (set(found), pairs, _richness(tree))
    seen: set[Hashable] = set()

    def novelty(number: int) -> tuple[int, ...]:
        single, paired, richness = left[number]
        # The first is the richest, so that it has axes to grow and operands to change.
        return (len(single - seen), len(paired - seen), richness) if seen else (0, 1, richness)

    while left and any(novelty(best := max(left, key=novelty))[:2]):
        single, paired, _ = left.pop(best)
        seen |= single | paired | {None}
        yield best


def _features(value: Any, path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list | tuple):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _features(inner, (*path, key))
    elif isinstance(value, torch.Tensor):
        yield path, (value.dim(), value.dtype) if value.numel() else "empty"
    elif isinstance(value, float | complex):  # Many are drawn at random.
        yield path, value if value in (0, 1, 2, torch.inf, -torch.inf) else "number"
    else:
        yield path, value if isinstance(value, int | str | torch.dtype | None) else type(value)


def _richness(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_richness, value.values() if isinstance(value, dict) else value))
    if isinstance(value, torch.Tensor):
        return 3 + 3 * min(4, sum(size > 1 for size in value.shape))
    # A flag may ask for more results, and fast paths are for plain numbers.
    return (value is True or value is None) - (type(value) is int and abs(value) > 1)
