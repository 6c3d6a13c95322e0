"""Which of an entry's samples others are derived from. The most telling come first."""

import itertools
from collections.abc import Iterator

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from torch_mydev.conformance._inputs.choosing import varied
from torch_mydev.conformance._judging.moving import is_dense, is_inexact
from torch_mydev.conformance._judging.trees import rank_of, tensors_in, with_tensors
from torch_mydev.conformance._suites.ops import traits
from torch_mydev.conformance._suites.ops.calls import call_on_cpu
from torch_mydev.conformance._suites.ops.samples import all_own, arguments, like

_MOST_CONSIDERED, _MOST_SEEDS, _LARGEST_SEED = 300, 20, 1 << 16
_RANDOM_BY_DEFAULT = ("dropout", "_like", "multi_head_attention_forward")


def picked(op: OpInfo, dtype: torch.dtype) -> list[SampleInput]:
    samples = []
    differentiable = is_inexact(dtype) and dtype in op.supported_backward_dtypes("cpu")
    try:
        for sample in itertools.islice(all_own(op, dtype, differentiable), _MOST_CONSIDERED):
            tensors = tensors_in(arguments(sample))
            if any(not is_dense(tensor) or tensor.numel() > _LARGEST_SEED for tensor in tensors):
                break
            samples.append(_with_positive_eps(sample) if traits.normalises(op) else sample)
    except Exception:  # The entry's own case tells of that.
        pass
    steady = [sample for sample in samples if _is_steady(sample)] or samples
    chosen = itertools.islice(varied(list(map(arguments, steady))), _MOST_SEEDS)
    if not (found := [steady[number] for number in chosen]):
        return []
    first, *others = found
    others.sort(key=lambda sample: _rank(sample) == 0)
    others = [*_with_defaults(op, steady), *_spread_over_ranks(op, first, others)]
    return [first, *others]


def _with_defaults(op: OpInfo, samples: list[SampleInput]) -> list[SampleInput]:
    """Samples like to set options, and programs to leave them, and to pass matrices."""
    fit = [s for s in samples if torch.is_tensor(s.input) and s.input.numel() > 1 and s.kwargs]
    fit.sort(key=lambda s: (abs(s.input.dim() - 2.1), len(s.args)))
    made = [like(s, (s.input, s.args, {})) for s in fit[:1]]
    return [s for s in made if not op.name.endswith(_RANDOM_BY_DEFAULT) and _works(op, s)]


def _spread_over_ranks(
    op: OpInfo, first: SampleInput, others: list[SampleInput]
) -> Iterator[SampleInput]:
    """Samples try their options on vectors, or have no vector at all, which has its own kernel."""
    ranks = {_rank(first)}
    for sample in others:
        if _rank(sample) == 1 and 1 in ranks and torch.is_tensor(sample.input):
            sample = _with_tensors_of(op, sample, tensors_in(arguments(first))) or sample
        ranks.add(_rank(sample))
        yield sample
    if 1 not in ranks and _rank(first) and (traits.takes_any_rank(op) or "pad" in op.name):
        flat = [
            t.detach().flatten().requires_grad_(t.requires_grad)
            for t in tensors_in(arguments(first))
        ]
        yield from filter(None, [_with_tensors_of(op, first, flat)])


def _with_tensors_of(
    op: OpInfo, sample: SampleInput, tensors: list[torch.Tensor]
) -> SampleInput | None:
    if [t.dtype for t in tensors] != [t.dtype for t in tensors_in(arguments(sample))]:
        return None
    given = iter(tensors)
    made = like(sample, with_tensors(lambda _: next(given), arguments(sample)))
    return made if _works(op, made) else None


def _works(op: OpInfo, sample: SampleInput) -> bool:
    try:
        return bool(tensors_in(call_on_cpu(op, arguments(sample))))
    except Exception:
        return False


def _rank(sample: SampleInput) -> int:
    return rank_of(arguments(sample))


def _with_positive_eps(sample: SampleInput) -> SampleInput:
    """With a negative one, a norm is NaN or infinite by the luck of rounding."""
    first, args, kwargs = arguments(sample)
    if args and isinstance(args[-1], float):
        args = (*args[:-1], abs(args[-1]))
    return like(sample, (first, args, kwargs))


def _is_steady(sample: SampleInput) -> bool:
    """Attention is worth more without dropout, and a norm without the NaN of a negative eps."""
    rate = sample.args[10] if len(sample.args) > 10 else sample.kwargs.get("dropout_p")
    if sample.kwargs.get("sorter") is not None:  # It fits only the values that it comes with.
        return False
    return not (isinstance(rate, float) and rate > 0) and (sample.kwargs.get("eps") or 0) >= 0
