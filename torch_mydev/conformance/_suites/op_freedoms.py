"""Ops that have more than one right answer, and what all their answers have in common."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput


def invariant_of(op: OpInfo, sample: SampleInput) -> OpInfo | None:
    """The op, with results that do not depend on its choices; None if it has none to make here."""
    if op.name in _FACTORISATIONS:
        reduce = _FACTORISATIONS[op.name]
        return _followed_by(op, lambda results, _: reduce(results))
    if op.name in _SELECTIONS and _may_pick_among_equals(sample):
        return _followed_by(op, _picked_values(_SELECTIONS[op.name]))
    return None


def _followed_by(op: OpInfo, reduce: Callable[[Any, SampleInput], Any]) -> OpInfo:
    def call(first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Gradients depend on the choice, so there are none.
        with torch.no_grad():
            return reduce(op(first, *args, **kwargs), SampleInput(first, args=args, kwargs=kwargs))

    changed: Any = copy.copy(op)
    changed.op, changed.supports_out, changed.inplace_variant = call, False, None
    return cast(OpInfo, changed)


def _from_eigenpairs(results: Any) -> Any:
    """Each vector's sign is free, and so is the order. The matrix that they make is not."""
    values, vectors = (tensor.cpu() for tensor in results)
    matrix = torch.linalg.solve(vectors, vectors * values.unsqueeze(-2), left=False)
    return [t.to(results[0].device) for t in (values.abs().sort().values, matrix)]


def _from_singular(u: torch.Tensor, values: torch.Tensor, vh: torch.Tensor) -> Any:
    rank = values.shape[-1]
    matrix = (u.cpu()[..., :rank] * values.cpu().unsqueeze(-2)) @ vh.cpu()[..., :rank, :]
    return values, matrix.to(u.device), u.shape, vh.shape


def _from_qr(results: Any) -> Any:
    q, r = results
    return r.abs(), (q.cpu() @ r.cpu()).to(q.device) if q.numel() else q


_FACTORISATIONS: dict[str, Callable[[Any], Any]] = {
    "linalg.eig": _from_eigenpairs,
    "linalg.eigh": _from_eigenpairs,
    "linalg.svd": lambda results: _from_singular(*results),
    "svd": lambda results: _from_singular(results.U, results.S, results.V.mH),
    "linalg.qr": _from_qr,
    "qr": _from_qr,
}

# They return indices, which are free among equal values. By op, where `dim` is in the arguments.
_SELECTIONS = {
    "argsort": 0,
    "sort": 0,
    "median": 0,
    "nanmedian": 0,
    "mode": 0,
    "kthvalue": 1,
    "topk": 1,
}


def _may_pick_among_equals(sample: SampleInput) -> bool:
    tensor = sample.input
    if tensor.layout != torch.strided or tensor.is_nested or sample.kwargs.get("stable"):
        return False
    return bool(tensor.detach().double().unique().numel() < tensor.numel())


def _picked_values(position: int) -> Callable[[Any, SampleInput], Any]:
    def reduce(results: Any, sample: SampleInput) -> Any:
        *values, indices = (results,) if isinstance(results, torch.Tensor) else results
        given = sample.args[position] if len(sample.args) > position else sample.kwargs.get("dim")
        if not values and indices.dim() != sample.input.dim():  # A median of the whole tensor.
            return results
        dim = -1 if given is None else given
        spread = indices if indices.dim() == sample.input.dim() else indices.unsqueeze(dim)
        picked = sample.input.cpu().gather(dim, spread.cpu()).to(indices.device)
        repeats = spread.cpu().sort(dim).values.diff(dim=dim).eq(0).any().item()
        return values, picked, indices.shape, indices.dtype, repeats

    return reduce
