"""Nested lists, tuples and dicts. torch's pytrees would take a third of a run's time."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_WHOLE = (torch.Size, PackedSequence)


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, (list, tuple)) or isinstance(tree, _WHOLE):
        return [tree]
    return [leaf for branch in tree for leaf in leaves(branch)]


def mapped(change: Callable[[Any], Any], tree: Any) -> Any:
    """It visits the leaves in the order of `leaves`."""
    if isinstance(tree, dict):
        return {key: mapped(change, branch) for key, branch in tree.items()}
    if not isinstance(tree, (list, tuple)) or isinstance(tree, _WHOLE):
        return change(tree)
    return getattr(tree, "_make", type(tree))([mapped(change, branch) for branch in tree])


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found = []
    for leaf in leaves(tree):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif isinstance(leaf, PackedSequence):
            found += tensors_in(list(leaf))
    return found


def rank_of(tree: Any) -> int:
    """That of its first tensor, or 0."""
    return next((tensor.dim() for tensor in tensors_in(tree)), 0)


def with_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return mapped(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)
