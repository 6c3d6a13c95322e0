"""A user's step, as a function from one list of tensors to the next."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

Tensors = list[torch.Tensor]


class Tree(NamedTuple):
    """A nested value, without its tensors."""

    spec: Any
    leaves: list[Any]  # `...` stands for a tensor.

    @staticmethod
    def of(value: object) -> tuple["Tree", Tensors]:
        # torch takes a subclass of tuple for a leaf.
        is_own_tuple = (
            isinstance(value, tuple) and type(value) is not tuple and not hasattr(value, "_make")
        )
        leaves, spec = tree_flatten(tuple(value) if is_own_tuple else value)  # type: ignore[arg-type]
        for kind in (type(leaf) for leaf in leaves if dataclasses.is_dataclass(leaf)):
            raise TypeError(
                f"a loop can't see the tensors in a {kind.__name__}; call "
                f"torch.export.register_dataclass({kind.__name__}) first"
            )
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        others = [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        return Tree((spec, type(value) if is_own_tuple else None), others), tensors

    def filled(self, tensors: Tensors) -> Any:
        (spec, kind), rest = self.spec, iter(tensors)
        value = tree_unflatten([next(rest) if x is ... else x for x in self.leaves], spec)
        return kind(value) if kind else value


class Steps:
    """`call(is_step, state, index)` runs the step or its inverse, for a state and an output."""

    def __init__(
        self,
        name: str,
        step: Callable[..., Any],
        x: Any,
        call: Callable[[bool, Any, int], tuple[Any, Any]],
    ) -> None:
        self.name, self.step, self._call = name, step, call
        first, self.start = Tree.of(x)
        if not self.start:
            raise TypeError(
                f"{name}: the state must be a tensor, or tuples, lists and dicts with some"
            )
        self._trees = [first]  # Before each step, since numbers in the state may change.
        self.outputs: list[tuple[Tree, Tensors]] = []

    def last(self, state: Tensors) -> Any:
        return self._trees[-1].filled(state)

    def take(self, index: int, state: Tensors) -> Tensors:
        result, output = self._call(True, self._trees[index].filled(state), index)
        tree, tensors = self._flattened("step", result, index)
        if index + 1 == len(self._trees):  # Not when it runs again.
            self._trees.append(self._trees[-1] if _are_alike(tree, self._trees[-1]) else tree)
            if output is not None or self.outputs:
                # The next step may overwrite the state, or any tensor outside it.
                shape, values = Tree.of(output)
                self.outputs.append((shape, [value.clone() for value in values]))
        return tensors

    def undo(self, index: int, state: Tensors) -> Tensors:
        result = self._call(False, self._trees[index + 1].filled(state), index)[0]
        return self._flattened("inverse", result, index)[1]

    def _flattened(self, role: str, result: Any, index: int) -> tuple[Tree, Tensors]:
        before = self._trees[index]
        tree, tensors = Tree.of(_in_order_of(before.filled(self.start), result))
        if len(tensors) != len(self.start):
            raise TypeError(
                f"{self.name}: {role} must return {len(self.start)} tensor(s), as the state has. "
                "What is to become a tensor must start as one"
            )
        # A step may return a plain tuple for a named one.
        is_flat = len(tree.leaves) == len(before.leaves) == len(tensors)
        return before if is_flat else tree, tensors


def _are_alike(a: Tree, b: Tree) -> bool:
    return a is b or (
        a.spec == b.spec and all(x is y for x, y in zip(a.leaves, b.leaves, strict=True))
    )


def _in_order_of(like: Any, value: Any) -> Any:
    """A step may write a dict's keys in any order."""
    if isinstance(like, dict) and isinstance(value, dict):
        if like.keys() != value.keys():
            raise TypeError(
                f"a step must keep the state's keys, {list(like)}, and returned {list(value)}"
            )
        ordered = {key: _in_order_of(like[key], value[key]) for key in like}
        return (
            ordered
            if type(value) is dict
            else value
            if list(like) == list(value)
            else type(value)(ordered)
        )
    if type(value) in (tuple, list) and isinstance(like, tuple | list) and len(like) == len(value):
        return type(value)(map(_in_order_of, like, value))
    return value
