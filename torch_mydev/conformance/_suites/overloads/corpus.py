"""Calls of ATen overloads, gathered from what torch's samples make on the CPU."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import OpInfo, SampleInput
from torch.utils._python_dispatch import TorchDispatchMode

from torch_mydev._kernels.schemas import Op
from torch_mydev.conformance._inputs.choosing import varied
from torch_mydev.conformance._judging.moving import Mover, is_dense
from torch_mydev.conformance._judging.snapshots import dense_pieces
from torch_mydev.conformance._judging.trees import tensors_in, with_tensors
from torch_mydev.conformance._suites.ops.calls import not_seeding_themselves
from torch_mydev.conformance._suites.ops.samples import arguments, layouts_of
from torch_mydev.conformance._suites.overloads import examples, sparse_examples

_CPU = torch.device("cpu")
_CALLS_KEPT, _SAMPLES_SEEN, _SAMPLES_RUN, _MOST_ELEMENTS = 3, 200, 12, 10_000
_KEYS = torch._C.DispatchKey
_COMPOSITES = (
    _KEYS.CompositeImplicitAutograd,
    _KEYS.CompositeExplicitAutograd,
    _KEYS.CompositeExplicitAutogradNonFunctional,
)


class Recorded(NamedTuple):
    named: dict[str, Any]  # The arguments, as they were before the call.
    results: list[torch.Tensor]


@functools.cache
def recorded() -> dict[Op, list[Recorded]]:
    recorder = _Recorder()
    with torch.random.fork_rng([]), not_seeding_themselves():
        torch.default_generator.manual_seed(0)
        for example in itertools.chain(examples.examples(), sparse_examples.examples()):
            _record(recorder, example)
        for op in op_db:
            for number, sample in enumerate(_samples(op)):
                for function in [op, *(op.aliases if number < 2 else ())]:
                    _record(recorder, functools.partial(_call, function, sample))
    return recorder.calls


def _samples(op: OpInfo) -> Iterator[SampleInput]:
    dtypes = op.supported_dtypes("cpu")
    dtype = next((d for d in (torch.float32, torch.int64, torch.complex64) if d in dtypes), None)
    differentiable = dtype != torch.int64 and dtype in op.supported_backward_dtypes("cpu")
    for suffix, make in layouts_of(op).items():
        if dtype and suffix in ("", "@sparse_csr"):
            samples = []
            with contextlib.suppress(Exception):
                for sample in itertools.islice(
                    make(dtype, differentiable), 3 if suffix else _SAMPLES_SEEN
                ):
                    if any(tensor.numel() > 10**6 for tensor in tensors_in(arguments(sample))):
                        break
                    samples.append(sample)
            chosen = varied(list(map(arguments, samples)))
            yield from (samples[n] for n in itertools.islice(chosen, 2 if suffix else _SAMPLES_RUN))


def _call(function: Callable[..., Any], sample: SampleInput) -> Any:
    first, args, kwargs = Mover(_CPU)(arguments(sample))
    return function(first, *args, **kwargs)


def _record(recorder: "_Recorder", call: Callable[[], Any]) -> None:
    """Autograd would take the composite ops apart before the recorder saw them."""
    with contextlib.suppress(Exception), torch._C._AutoDispatchBelowAutograd(), recorder:
        call()
    with contextlib.suppress(Exception):
        results = [p for t in tensors_in(call()) if t.requires_grad for p in dense_pieces(t)]
        weights = list(map(torch.rand_like, results))
        with torch._C._AutoDispatchBelowAutograd(), recorder:
            torch.autograd.backward(results, weights)


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Op, list[Recorded]] = {}
        self._seen: set[object] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        calls = self.calls.setdefault(op, [])
        tensors = tensors_in((args, kwargs))
        options = [arg for arg in args if isinstance(arg, str)]
        kind = (op, len(args), *options, *((t.layout, t.dtype, t.dim()) for t in tensors))
        if kind in self._seen or len(calls) >= 2 * _CALLS_KEPT or not all(map(_is_fit, tensors)):
            return op(*args, **kwargs)
        self._seen.add(kind)
        copy = functools.partial(with_tensors, _copy)
        names = (parameter.name for parameter in op._schema.arguments)
        named = copy(dict(zip(names, args, strict=False)) | kwargs)
        key = next(filter(op.has_kernel_for_dispatch_key, _COMPOSITES), None)
        if key is not None and not op.has_kernel_for_dispatch_key(_KEYS.CPU):
            inner_args, inner_kwargs = copy((args, kwargs))
            with contextlib.suppress(Exception), self:  # For the calls that it makes in turn.
                op._op_dk(key, *inner_args, **inner_kwargs)
        results = op(*args, **kwargs)
        written = [named[p.name] for p in op._schema.arguments if p.is_write and p.name in named]
        calls.append(Recorded(named, copy(tensors_in(results) or tensors_in(written[:1]))))
        return results


def _is_fit(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and 0 < tensor.numel() <= _MOST_ELEMENTS
    )


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return Mover(_CPU)(tensor) if is_dense(tensor) else tensor.clone()
