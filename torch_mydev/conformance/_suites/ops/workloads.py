"""The sizes and options that models have, for the ops that they spend their time in.

Backends keep kernels for just these, such as one query against a head of 128, and no sample that
is grown along its axes comes upon them.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal.opinfo.core import OpInfo

from torch_mydev.conformance._inputs.extremes import Change
from torch_mydev.conformance._inputs.filling import noise
from torch_mydev.conformance._suites.ops.samples import Arguments

_VOCABULARY = 32001


def of(op: OpInfo) -> list[Callable[[], Arguments]]:
    """In float32."""
    calls = _CALLS.get(op.full_name.removeprefix("nn.functional."))
    return [functools.partial(_made, *call) for call in calls()] if calls else []


def _values(draws: torch.Tensor) -> torch.Tensor:
    return (draws * 4 - 2).requires_grad_()


class _X:
    """A tensor that is made only when its call is."""

    def __init__(self, *shape: int, change: Change = _values) -> None:
        self.shape, self.change = shape, change


_Call = tuple[tuple[Any, ...], dict[str, Any]]


def _call(*args: Any, **kwargs: Any) -> _Call:
    return args, kwargs


def _made(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    def make(number: int, value: Any) -> Any:
        if not isinstance(value, _X):
            return value
        draws = noise(value.shape, 977 * number)
        return value.change(draws)

    first, *others = (make(number, value) for number, value in enumerate(args))
    return first, tuple(others), {key: make(len(key), value) for key, value in kwargs.items()}


def _tokens(count: int, *shape: int, padding: int | None = None) -> _X:
    """Low ones repeat often, as in text. A fifth may be padding."""

    def change(draws: torch.Tensor) -> torch.Tensor:
        tokens = (count - 1) - ((count - 1) * (1 - draws**4)).long()
        return tokens if padding is None else tokens.masked_fill(draws * 50 % 1 < 0.2, padding)

    return _X(*shape, change=change)


def _attention() -> Iterator[_Call]:
    def heads(batch: int, count: int, length: int, width: int) -> _X:
        """As they are split from a projection."""
        return _X(batch, length, count, width, change=lambda x: _values(x.transpose(1, 2)))

    def seen(*shape: int) -> _X:
        return _X(*shape, change=lambda x: (x < 0.7).index_fill(-1, torch.tensor(0), True))

    for queries, keys, width in ((1, 38, 64), (1, 1025, 128), (4, 130, 96), (8, 4097, 64)):
        cache = _X(2, 2, keys, width)
        yield _call(_X(2, 2, queries, width), cache, cache)
        if keys < 2000:
            yield _call(heads(2, 4, queries, width), cache, cache, enable_gqa=True)
            yield _call(_X(2, 2, queries, width), cache, cache, seen(2, 1, queries, keys))
    for length, width in ((129, 64), (67, 128), (64, 80), (33, 256), (257, 32)):
        yield _call(*[heads(2, 2, length, width)] * 3, is_causal=True)
        yield _call(*[_X(2, 3, length, width)] * 3, _X(2, 1, length, length))
    yield _call(_X(2, 2, 65, 64), *[_X(2, 2, 77, 64)] * 2, seen(2, 1, 1, 77), scale=0.3)
    yield _call(_X(1, 2, 17, 64), *[_X(1, 2, 130, 64)] * 2, is_causal=True)


def _linear() -> Iterator[_Call]:
    for *rows, ins, outs in ((1, 1024, 513), (1, 1, 768, 256), (2, 1, 64, 4097), (2, 33, 768, 130)):
        yield _call(_X(*rows, ins), _X(outs, ins), _X(outs))
    yield _call(_X(4, 512), _X(512, 512))


def _products(*batch: int) -> Iterator[_Call]:
    for rows, inner, columns in ((1, 128, 1025), (1, 1025, 128), (256, 64, 256), (8, 2048, 8)):
        yield _call(_X(*batch, rows, inner), _X(*batch, inner, columns))


def _convolution() -> Iterator[_Call]:
    yield _call(_X(1, 3, 57, 57), _X(32, 3, 7, 7), None, 2, 3)
    yield _call(_X(2, 64, 14, 14), _X(64, 64, 3, 3), _X(64), 1, 1)
    yield _call(_X(2, 64, 14, 14), _X(128, 64, 1, 1), None, 2)
    yield _call(_X(2, 96, 14, 14), _X(96, 1, 3, 3), None, 2, 1, 1, 96)
    yield _call(_X(1, 32, 9, 9), _X(64, 1, 5, 5), _X(64), 1, 2, 1, 32)
    yield _call(_X(2, 64, 1, 1), _X(16, 64, 3, 3), _X(16), 1, 1)
    yield _call(_X(1, 32, 17, 17), _X(32, 8, 3, 3), None, 1, 2, 2, 4)
    yield _call(_X(1, 3, 64, 64), _X(48, 3, 16, 16), _X(48), 16)


def _sound() -> Iterator[_Call]:
    yield _call(_X(1, 80, 300), _X(32, 80, 3), _X(32), 2, 1)
    yield _call(_X(1, 1, 16000), _X(16, 1, 10), None, 5)
    yield _call(_X(2, 256, 33), _X(256, 1, 4), _X(256), 1, 3, 1, 256)


def _norms(parameters: int) -> Iterator[_Call]:
    for *rows, width in ((2, 17, 768), (1, 1, 4096), (3, 5120), (130, 64)):
        yield _call(_X(*rows, width), (width,), *[_X(width)] * parameters)


def _logits(*others: Any) -> Iterator[_Call]:
    yield _call(_X(2, _VOCABULARY), *others)
    yield _call(_X(2, 2, 33, 512), *others)


def _losses() -> Iterator[_Call]:
    yield _call(_X(9, _VOCABULARY), _tokens(_VOCABULARY, 9, padding=-100))
    yield _call(_X(1025, 10), _tokens(10, 1025, padding=-100))
    yield _call(_X(2, 21, 33, 33), _tokens(21, 2, 33, 33, padding=255), ignore_index=255)


def _embeddings() -> Iterator[_Call]:
    yield _call(_X(1000, 64), _tokens(1000, 4, 1025, padding=0), padding_idx=0)
    yield _call(_X(100, 768), _tokens(100, 2, 33), scale_grad_by_freq=True)


_CALLS: dict[str, Callable[[], Any]] = {
    "scaled_dot_product_attention": _attention,
    "linear": _linear,
    "mm": _products,
    "bmm": functools.partial(_products, 2),
    "conv1d": _sound,
    "conv2d": _convolution,
    "conv_transpose2d": lambda: [_call(_X(2, 32, 8, 8), _X(32, 16, 4, 4), _X(16), 2, 1)],
    "layer_norm": functools.partial(_norms, 2),
    "rms_norm": functools.partial(_norms, 1),
    "group_norm": lambda: [_call(_X(2, 64, side, side), 32, *[_X(64)] * 2) for side in (1, 32)],
    "batch_norm": lambda: [
        _call(_X(*shape), None, None, *[_X(shape[1])] * 2, training=True)
        for shape in ((1025, 8), (4, 64, 14, 14), (16, 512, 1, 1))
    ],
    "max_pool2d": lambda: [_call(_X(2, 16, 56, 56), 3, 2, 1)] * 2,
    "adaptive_avg_pool2d": lambda: [_call(_X(2, 512, 7, 7), 1)] * 2,
    "softmax": functools.partial(_logits, -1),
    "log_softmax": functools.partial(_logits, -1),
    "topk": functools.partial(_logits, 50),
    "cross_entropy": _losses,
    "nll_loss": _losses,
    "embedding": _embeddings,
}
