"""torch's `optim_db`: a few steps in each configuration and implementation."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal.common_optimizers import OptimizerInfo, optim_db

from torch_mydev.conformance._inputs.layouts import column_major
from torch_mydev.conformance._judging.describing import describe_call
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.snapshots import Anywhere
from torch_mydev.conformance._judging.tolerances import override_in
from torch_mydev.conformance._judging.trials import Outcomes, compare
from torch_mydev.conformance._suites import Entry, with_two_quick_dtypes

_REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_COMPLEX = (torch.complex64, torch.complex128)
_SHAPES = ((5, 4), (1, 3), (7, 19))  # Muon takes only matrices.
_STEPS = 7  # RAdam changes its formula at the sixth.

# The keyword arguments, and whether the gradients are sparse.
Sample = tuple[dict[str, Any], bool]


def entries() -> dict[str, Entry]:
    return {
        info.name: with_two_quick_dtypes(
            info.name,
            functools.partial(_check, info),
            _REAL + (_COMPLEX if info.supports_complex else ()),
        )
        for info in optim_db
    }


def _check(info: OptimizerInfo, run: Run, dtype: torch.dtype) -> None:
    rules = Rules(dtype, override_in(info.decorators, run.device.type, dtype))
    starts = [torch.randn(shape, dtype=dtype) for shape in _SHAPES]
    if info.name != "LBFGS":  # It takes only contiguous parameters.
        starts[0] = column_major(starts[0])
    targets = [torch.randn_like(start) for start in starts]
    for sample in run.samples(_samples(info), _describe):
        compare(run, functools.partial(_descend, info, sample, starts, targets), rules)


def _samples(info: OptimizerInfo) -> Iterator[Sample]:
    # torch's default differs by device, and implementations round differently, so each is named.
    plain = {"foreach": False} if "foreach" in info.supported_impls else {}
    implementations = [plain, *(plain | {flag: True} for flag in info.supported_impls)]
    for configuration in info.optim_inputs_func(device="cpu"):
        for implementation in implementations:
            yield configuration.kwargs | implementation, info.only_supports_sparse_grads
        if info.supports_sparse and not info.only_supports_sparse_grads:
            yield configuration.kwargs | plain, True


def _descend(
    info: OptimizerInfo,
    sample: Sample,
    starts: list[torch.Tensor],
    targets: list[torch.Tensor],
    move: Mover,
) -> Outcomes:
    kwargs, is_sparse = sample
    parameters, targets = move((starts, targets))
    construct: Any = info.optim_cls
    optimizer = construct(parameters, **copy.deepcopy(kwargs))

    def closure() -> torch.Tensor:
        """Half the squared distance to the targets, and its gradient."""
        offsets = [p - target for p, target in zip(parameters, targets, strict=True)]
        for parameter, offset in zip(parameters, offsets, strict=True):
            parameter.grad = offset.triu().to_sparse() if is_sparse else offset
        return torch.stack([offset.abs().square().sum() for offset in offsets]).sum() / 2

    for _ in range(1 if info.step_requires_closure else _STEPS):  # A step of LBFGS is twenty.
        optimizer.step(closure)
    yield "parameters", parameters
    # LBFGS keeps its own history, of a length that depends on rounding.
    if not info.step_requires_closure:
        # Implementations differ in where they keep the step count.
        yield "state", Anywhere([dict(sorted(optimizer.state[p].items())) for p in parameters])


def _describe(sample: Sample) -> str:
    return describe_call(**sample[0]) + (" with sparse gradients" if sample[1] else "")
