"""Counting a program's steps, and ending it once more of them would tell nothing new."""

import functools
import gc
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_step

from torch_mydev import _C
from torch_mydev._tools.checking.figures import FIT_STEPS
from torch_mydev._tools.fit import ending, roles

# How many steps with no new peak end the run: if they are all alike, and otherwise.
_ALIKE, _VARIED = 2, 20
_MOST_STEPS = 200
# With no optimizer, so many allocations and frees stand for a step, and it takes more of those:
# a sampler's loop may well be followed by a larger decoder.
_STRETCH, _ALIKE_STRETCHES = 100_000, 10

ends: list[int] = []  # The ledger's length after each step.
_peaks: list[tuple[int, int]] = []  # Allocated and reserved, within each step.
_stretches: list[tuple[int, int]] = []
_counts: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
_outermost: weakref.ref[Optimizer] | None = None  # One optimizer's step may call another's.
# The run ends as the next step begins, so that the program may still log and evaluate the last.
_due: Callable[[], None] | None = None
_wanted = int(os.environ.get(FIT_STEPS, 0))


def install(device_type: str) -> None:
    before_step(_begin)
    after_step(_finish)
    roles.on_forward.append(_watch_forward)


@torch._disable_dynamo
def _begin(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    global _outermost
    if _due:
        _due()
    if not (_outermost and _outermost()):
        _outermost = weakref.ref(optimizer)


@torch._disable_dynamo
def _finish(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    global _outermost, _due
    if _outermost and _outermost() is not optimizer:
        return
    _outermost = None
    if optimizer not in _counts:
        # It and the others that have yet to step take over from any that have.
        if optimizer not in _stepped:
            _counts.clear()
        _counts.update(dict.fromkeys([optimizer, *_waiting_optimizers()], len(ends)))
    _stepped.add(optimizer)
    count = _counts[optimizer] = _counts[optimizer] + 1
    # Where several take turns, as in a GAN, the last of them ends the step.
    is_awaited = count - 1 in _counts.values()
    if is_awaited or count <= len(ends) or not _C.ledger_length():
        return
    ends.append(_C.ledger_length())
    _peaks.append(_C.take_peaks())
    if _wanted:
        if len(ends) == _wanted:
            _due = functools.partial(ending.end, "steps")
    elif _is_flat(_VARIED) or (_are_alike() and _is_flat(_ALIKE)):
        waits = bool(_waiting_optimizers())
        if not waits or len(ends) >= _MOST_STEPS:
            details = {"steps_differ": not _are_alike(), "an_optimizer_waits": waits}
            _due = functools.partial(ending.end, "settled", **details)
    elif len(ends) >= _MOST_STEPS:
        _due = functools.partial(ending.end, "unsettled")


def _is_flat(count: int) -> bool:
    before, since = _peaks[:-count], _peaks[-count:]
    return bool(before) and all(
        max(peak[i] for peak in since) <= max(peak[i] for peak in before) for i in (0, 1)
    )


def _are_alike() -> bool:
    return len(_peaks) > _ALIKE and len({allocated for allocated, _ in _peaks[-_ALIKE - 1 :]}) == 1


def _watch_forward() -> None:
    if _due and torch.is_grad_enabled():
        _due()


def look_in() -> None:
    """The runtime calls this every few thousand allocations."""
    if _due and _C.ledger_length() > ends[-1] + _STRETCH:
        _due()
    if _wanted or ends or _C.ledger_length() < _STRETCH * (len(_stretches) + 1):
        return
    # A decoder's cache grows in each stretch, so only a loop that repeats itself ends here.
    _stretches.append(_C.take_peaks())
    last = _stretches[-_ALIKE_STRETCHES:]
    if last.count(last[0]) == _ALIKE_STRETCHES and not _waiting_optimizers():
        ending.end("settled", steps_differ=False)


def _waiting_optimizers() -> list[Optimizer]:
    """Those that have yet to step. A wrapper, such as accelerate's, has no hooks."""
    optimizers = (x for x in gc.get_objects() if issubclass(type(x), Optimizer))
    return [x for x in optimizers if x not in _stepped and "_optimizer_step_pre_hooks" in vars(x)]
