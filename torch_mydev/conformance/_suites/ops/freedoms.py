"""Ops that have more than one right answer, and what all their answers have in common."""

import copy
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from torch_mydev.conformance._judging.moving import is_dense
from torch_mydev.conformance._judging.trees import leaves, tensors_in


def invariant_of(op: OpInfo, sample: SampleInput, outcome: str) -> OpInfo | None:
    """The op, with results that do not depend on its choices; None if they can't have changed
    that outcome."""
    if outcome == "gradients" and op.name in _SORT_INSIDE and _may_pick_among_equals(sample):
        return _followed_by(op, lambda results, _: results)
    if outcome != "values":
        return None
    if op.name in _FACTORISATIONS:
        return _followed_by(op, lambda results, _: _on_cpu(_FACTORISATIONS[op.name], results))
    if op.name in ("native_batch_norm", "_native_batch_norm_legit") and not sample.args[-3]:
        # In evaluation, what it saves for backward is the device's own business.
        return _followed_by(op, lambda results, _: results[0])
    if op.name in _SAVE_STATISTICS:  # For halves, CUDA's are float32.
        return _followed_by(op, lambda results, _: [t.to(results[0].dtype) for t in results[:3]])
    if op.name == "topk" and not (sample.args[3:] or [sample.kwargs.get("sorted", True)])[0]:
        return _followed_by(op, _picked_values(_SELECTIONS[op.name], in_any_order=True))
    if op.name == "mode" and is_dense(sample.input):
        return _followed_by(op, _how_frequent)
    if op.name in _SELECTIONS and _may_pick_among_equals(sample):
        return _followed_by(op, _picked_values(_SELECTIONS[op.name]))
    return None


def is_defined(op: OpInfo, sample: SampleInput) -> bool:
    """Whether the inputs keep the rules that torch states and does not check."""
    given = [sample.input, *sample.args, *sample.kwargs.values()]
    indices = [t for t in tensors_in(given[1:]) if t.dtype in (torch.int64, torch.int32)]
    if op.name == "scatter" and indices and indices[0].dim():
        return _are_distinct(indices[0], sample.args[0]) or "reduce" in sample.kwargs
    if op.name in ("index_copy", "index_put", "put") and indices:
        accumulates = sample.kwargs.get("accumulate") or given[-1] is True
        return accumulates or _are_distinct(indices[0].flatten(), 0)
    if op.name in ("bucketize", "searchsorted"):
        edges = given[op.name == "bucketize"]
        if (sorter := sample.kwargs.get("sorter")) is not None:
            edges = edges.gather(-1, sorter)
        return not edges.dim() or bool((edges[..., 1:] >= edges[..., :-1]).all())
    if (offsets := sample.kwargs.get("offsets")) is not None and "embedding_bag" in op.name:
        reaches_end = not sample.kwargs.get("include_last_offset") or offsets[-1] == len(indices[0])
        return bool(reaches_end and (offsets.diff() >= 0).all())
    if "batch_norm" in op.name:
        has_spread = sample.input.dim() > 1 and sample.input.numel() > sample.input.shape[1]
        return has_spread and all(t.shape == sample.input.shape[1:2] for t in tensors_in(given[1:]))
    if op.name == "nn.functional.scaled_dot_product_attention":
        query, key, value = (tensor.shape for tensor in given[:3])
        shares_heads = sample.kwargs.get("enable_gqa") and query[-3] % max(1, key[-3]) == 0
        fits = query[:-2] == key[:-2] or (shares_heads and query[0] == key[0])
        return bool(key[:-1] == value[:-1] and (fits or len(query) != len(key)))
    if op.name.startswith("fft.") and op.name.endswith(("2", "n")):
        # Past that, MKL overruns a buffer.
        return bool(given[0].dim() < 3 or max(given[0].shape) < 70)
    if op.name == "native_group_norm":
        return bool(given[0].shape[:2] == tuple(given[3:5]))
    if "max_pool" in op.name and "dilation" in sample.kwargs:  # A window may hold only padding.
        sides = sample.input.shape[-int(op.name.partition("pool")[2][0]) :]
        return bool(min(sides) >= max(leaves(sample.kwargs["dilation"])))
    if (
        op.name.startswith("_upsample") and "scales_h" in sample.kwargs
    ):  # A scale may lead past the image's edge.
        scales = sample.kwargs["scales_h"], sample.kwargs["scales_w"]
        sides = zip(scales, given[0].shape[2:], sample.kwargs["output_size"], strict=True)
        return all(scale is None or new <= old * scale for scale, old, new in sides)
    if op.name == "corrcoef":  # Of a constant, it is one rounding error over another.
        return bool(torch.atleast_1d(sample.input).diff().ne(0).any(-1).all())
    if op.name == "_softmax_backward_data":
        return bool(given[0].shape == given[1].shape)
    if op.name == "nn.functional.ctc_loss":
        return bool(given[1].max() < given[0].shape[-1])
    if op.variant_test_name == "circular":  # Where it crops and wraps at once, it reads garbage.
        return bool(min(given[1]) >= 0)
    return True


def _are_distinct(indices: torch.Tensor, dim: int) -> bool:
    """Of two writes to one place, either may come last."""
    return bool(indices.sort(dim).values.diff(dim=dim).ne(0).all())


def _followed_by(op: OpInfo, reduce: Callable[[Any, SampleInput], Any]) -> OpInfo:
    def call(first: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # Gradients depend on the choice, so there are none.
        with torch.no_grad():
            return reduce(op(first, *args, **kwargs), SampleInput(first, args=args, kwargs=kwargs))

    changed: Any = copy.copy(op)
    changed.op, changed.supports_out, changed.inplace_variant = call, False, None
    return cast(OpInfo, changed)


def _on_cpu(reduce: Callable[..., Any], results: Any) -> Any:
    """So that the device needs no other op. Its results' own traits are compared too."""
    tensors = tensors_in(results)
    traits = [(t.shape, t.dtype) for t in tensors]
    return traits, [t.to(tensors[0].device) for t in reduce(*(t.cpu() for t in tensors))]


def _gram(columns: torch.Tensor) -> torch.Tensor:
    return columns.mH @ columns if columns.dim() > 1 else columns


def _in_any_order(values: torch.Tensor) -> list[torch.Tensor]:
    return [part.sort().values for part in (values.real, values.imag, values.abs())]


def _eig(values: torch.Tensor, vectors: torch.Tensor) -> list[torch.Tensor]:
    matrix = torch.linalg.solve(vectors, vectors * values.unsqueeze(-2), left=False)
    return [*_in_any_order(values), matrix, torch.linalg.vector_norm(vectors, dim=-2)]


def _eigh(values: torch.Tensor, vectors: torch.Tensor) -> list[torch.Tensor]:
    return [values, (vectors * values.unsqueeze(-2)) @ vectors.mH, _gram(vectors)]


def _svd(u: torch.Tensor, values: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    rank = values.shape[-1]
    return [values, (u[..., :rank] * values.unsqueeze(-2)) @ v[..., :rank].mH, _gram(u), _gram(v)]


# The sign of each vector is free. What they multiply to, and that they are orthonormal, is not.
_FACTORISATIONS: dict[str, Callable[..., list[torch.Tensor]]] = {
    "linalg.eig": _eig,
    "linalg.eigvals": _in_any_order,
    "linalg.eigh": _eigh,
    "linalg.svd": lambda u, values, vh: _svd(u, values, vh.mH),
    "svd": _svd,
    **dict.fromkeys(
        ("linalg.qr", "qr"), lambda q, r: [r.abs(), q @ r if q.numel() else q, _gram(q)]
    ),
}

_SAVE_STATISTICS = (
    "native_layer_norm",
    "native_batch_norm",
    "_native_batch_norm_legit",
    "_batch_norm_with_update",
)
# They return indices, which are free among equal values. By op, where `dim` is in the arguments.
_SELECTIONS = {
    "argsort": 0,
    "sort": 0,
    "median": 0,
    "nanmedian": 0,
    "kthvalue": 1,
    "topk": 1,
}
# Their gradient goes to whichever of equal values the sort has picked.
_SORT_INSIDE = ("msort", "quantile", "nanquantile", "masked.median")


def _may_pick_among_equals(sample: SampleInput) -> bool:
    tensor = sample.input
    if not is_dense(tensor) or sample.kwargs.get("stable"):
        return False
    return bool(tensor.detach().double().nan_to_num().unique().numel() < tensor.numel())


def _picked_values(position: int, in_any_order: bool = False) -> Callable[[Any, SampleInput], Any]:
    def reduce(results: Any, sample: SampleInput) -> Any:
        *values, indices = (results,) if isinstance(results, torch.Tensor) else results
        given = sample.args[position] if len(sample.args) > position else sample.kwargs.get("dim")
        if not values and indices.dim() != sample.input.dim():  # A median of the whole tensor.
            return results
        dim = -1 if given is None else given
        spread = indices if indices.dim() == sample.input.dim() else indices.unsqueeze(dim)
        picked = sample.input.cpu().gather(dim, spread.cpu()).to(indices.device)
        repeats = spread.cpu().sort(dim).values.diff(dim=dim).eq(0).any().item()
        if in_any_order:
            values, picked = [values[0].sort(dim).values], picked.sort(dim).values
        return values, picked, indices.shape, indices.dtype, repeats

    return reduce


def _how_frequent(results: Any, sample: SampleInput) -> Any:
    """Any of the most frequent values is a mode."""
    values, indices = results
    dim = sample.args[0] if sample.args else sample.kwargs.get("dim", -1)
    given = sample.input.cpu()
    found, places = (t.cpu() if t.dim() == given.dim() else t.cpu().unsqueeze(dim) for t in results)
    counts, is_there = (given == found).sum(dim), given.gather(dim, places) == found
    return values.shape, values.dtype, indices.dtype, counts.tolist(), is_there.tolist()
