"""`op@huge`: offsets past 2^31, which an index of 32 bits can't hold.

Each entry gets a small sample whose rows lie far apart in one large storage. A few kernels also get
a tensor that really has so many elements. No case holds more than 9 GiB at once.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import torch
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

from torch_mydev.conformance._inputs.filling import noise
from torch_mydev.conformance._judging.describing import describe_call
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.trials import Outcomes, Trial, compare
from torch_mydev.conformance._suites import Entry
from torch_mydev.conformance._suites.ops import traits
from torch_mydev.conformance._suites.ops.calls import moved, not_seeding_themselves, rules_for
from torch_mydev.conformance._suites.ops.samples import describe
from torch_mydev.conformance._suites.ops.seeds import seeds_of

_FAR = 2**31 + 2**16
_SMALL_DTYPES = (torch.uint8, torch.float16, torch.bfloat16)
# Their results keep the strides of their input, and so would be as large.
_KEEP_STRIDES = ("diagonal_scatter", "select_scatter", "slice_scatter")
_NEED_NO_GAPS = ("view", "view_as", "native_group_norm")

_COLUMNS, _PERIOD = 4096, 61
_DENSE_BYTES = 2**32
# Of a matrix that is a little larger than that. Only the ends of a result are compared.
_DENSE: dict[str, tuple[torch.dtype, Callable[[torch.Tensor], torch.Tensor]]] = {
    "fill": (torch.uint8, lambda x: x.fill_(7)),
    "clone": (torch.uint8, torch.clone),
    "add": (torch.uint8, lambda x: x + x[-1]),
    "eq": (torch.uint8, lambda x: x == 3),
    "cat": (torch.uint8, lambda x: torch.cat([x[1:], x[:1]])),
    "flip": (torch.uint8, lambda x: x.flip(0)),
    "tril": (torch.uint8, lambda x: x.tril(2048 - len(x))),
    "amax": (torch.uint8, lambda x: x.amax(1)),
    "argmax": (torch.uint8, lambda x: x.view(-1).index_fill_(0, _last(x, x.numel()), 9).argmax()),
    "any": (torch.uint8, lambda x: x.zero_().view(-1).index_fill_(0, _last(x, x.numel()), 1).any()),
    "cumsum": (torch.uint8, lambda x: x.cumsum(1, dtype=torch.uint8)),
    "index_select": (torch.uint8, lambda x: x.index_select(0, _last(x, len(x)))),
    "take": (torch.uint8, lambda x: x.take(_last(x, x.numel()))),
    "sum": (torch.bfloat16, lambda x: x.sum(1)),
    "mv": (torch.bfloat16, lambda x: x.mv(x[0])),
    "softmax": (torch.bfloat16, lambda x: x.softmax(1)),
    "layer_norm": (torch.bfloat16, lambda x: torch.layer_norm(x, [_COLUMNS])),
}


def dtypes_of(op: OpInfo) -> list[torch.dtype]:
    if op.is_factory_function or traits.is_fixed(op) or op.name in _KEEP_STRIDES + _NEED_NO_GAPS:
        return []
    return [dtype for dtype in _SMALL_DTYPES if dtype in op.supported_dtypes("cpu")][:1]


def quick_dtypes_of(op: OpInfo) -> list[torch.dtype]:
    return []


def check(op: OpInfo, run: Run, dtype: torch.dtype) -> None:
    seeds = [s for s in seeds_of(op, dtype) if torch.is_tensor(s.tree[0]) and s.tree[0].numel() > 1]
    for sample in run.samples([seed.cast(seed.tree, dtype) for seed in seeds[:1]], describe):
        trial = functools.partial(_far_apart, op, sample)
        _compare(run, trial, rules_for(op, run, dtype))


def dense_entries() -> dict[str, Entry]:
    return {
        f"{name}.dense@huge": Entry(functools.partial(_check_dense, call), [dtype])
        for name, (dtype, call) in _DENSE.items()
    }


def _far_apart(op: OpInfo, sample: SampleInput, move: Mover) -> Outcomes:
    (x, *args), kwargs = moved(op, sample, move)
    far = x
    # The CPU needs no such storage to know the answer, unless a script is being written.
    if move.device.type != "cpu" or move.is_traced:
        dim = next(dim for dim, size in enumerate(x.shape) if size > 1)
        strides = list(x.contiguous().stride())
        strides[dim] = -(-_FAR // (x.shape[dim] - 1))
        far = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=move.device)
        far = far.copy_(x.detach())
    yield "values", op(far.detach(), *args, **kwargs)


def _check_dense(call: Callable[[torch.Tensor], Any], run: Run, dtype: torch.dtype) -> None:
    def trial(move: Mover) -> Outcomes:
        if move.is_for_reference:  # In 64 bits it would pass the cap.
            return
        x = move(tile).repeat(repeats, 1)
        result = call(x).view(-1)
        ends = result[: 2 * _COLUMNS].clone(), result[-2 * _COLUMNS :].clone()
        del x, result
        yield "values", ends

    repeats = _DENSE_BYTES // (dtype.itemsize * _COLUMNS * _PERIOD) + 2
    tile = (noise((_PERIOD, _COLUMNS), 0) * 8).to(dtype)
    run.description = describe_call(tile.to("meta").repeat(repeats, 1))
    _compare(run, trial, Rules(dtype, least_share=1e-3))


def _last(x: torch.Tensor, count: int) -> torch.Tensor:
    return torch.arange(count - 3, count, device=x.device)


def _compare(run: Run, trial: Trial, rules: Rules) -> None:
    try:
        with not_seeding_themselves():
            compare(run, trial, rules)
    except torch.OutOfMemoryError:
        raise SkipTest(f"{run.device} has too little memory") from None
    finally:  # The device's memory may be the host's, which the next case's reference needs.
        with contextlib.suppress(RuntimeError):
            torch.accelerator.empty_cache()
