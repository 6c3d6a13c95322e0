"""Whole models: a few steps of training, and generation, eager and under autocast.

First each call that the model makes on the CPU is judged alone, in order, with the inputs that it
had there. So a failure names the first op that diverges. Then the model runs on the device from end
to end, and may be a few times as far from float64 as the CPU is.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import SkipTest

import torch

from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.trials import without_onednn
from torch_mydev.conformance._suites import Entry
from torch_mydev.conformance._suites.direct import judge_call
from torch_mydev.conformance._suites.models.families import FAMILIES, Family
from torch_mydev.conformance._suites.models.recording import Call, Recorder

_CPU = torch.device("cpu")
_STEPS = 3
_LOSS_SCALE = 256  # So that float16 keeps the gradients.
_TIMES_THE_CPU = 4

Results = dict[str, torch.Tensor]
Around = Callable[[], contextlib.AbstractContextManager[Any]]
# Takes a mover, what autocast is to be, and what is to surround the calls that can be recorded.
Program = Callable[[Mover, Around, Around], Results]


def entries() -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    halves = [torch.bfloat16, torch.float16]
    for name, family in FAMILIES.items():
        tasks = {name: _training} | (
            {f"{name}.generation": _generation} if family.generates else {}
        )
        for task, prepare in tasks.items():
            check = functools.partial(_check, functools.partial(prepare, family))
            found[task] = Entry(check, [torch.float32])
            found[f"{task}@autocast"] = Entry(check, halves, [halves[len(found) // 2 % 2]])
    return found


def _training(family: Family) -> Program:
    start, batch = family.build(), family.batch()

    def program(move: Mover, autocast: Around, watched: Around) -> Results:
        model, given = move.module(start), move(batch)
        named = dict(model.named_parameters())
        optimizer: torch.optim.Optimizer = torch.optim.SGD(named.values(), 0.02, 0.9, foreach=True)
        # With a small eps, the sign of a rounding error would be a whole step.
        if family.takes_adam:
            optimizer = torch.optim.AdamW(named.values(), 2e-3, eps=1e-2, foreach=True)
        results = {}
        for step in range(_STEPS):
            with contextlib.nullcontext() if step else watched():
                with autocast():
                    loss = model(*given)
                optimizer.zero_grad()
                (loss * _LOSS_SCALE).backward()
                grads = {name: p.grad for name, p in named.items() if p.grad is not None}
                torch._foreach_div_(list(grads.values()), _LOSS_SCALE)
                optimizer.step()
            results[f"the loss of step {step + 1}"] = loss
            if step == 0:
                results["the gradients"] = torch.cat([g.cpu().flatten() for g in grads.values()])
        pairs = zip(model.state_dict().values(), start.state_dict().values(), strict=True)
        changes = [(new.cpu() - old).flatten() for new, old in pairs if old.is_floating_point()]
        results["the change of the weights"] = torch.cat(changes)
        with torch.no_grad(), autocast():
            results["the loss in evaluation"] = model.eval()(*given)
        return results

    return program


def _generation(family: Family) -> Program:
    start: Any = family.build().eval()
    prompt = family.batch()[0][1:, :17]
    with torch.no_grad():
        tokens = torch.stack(list(start.generate(prompt, None)), 1).argmax(-1)

    def program(move: Mover, autocast: Around, watched: Around) -> Results:
        model: Any = move.module(start)
        given = move((prompt, tokens))
        with torch.no_grad(), autocast(), watched():
            steps = list(model.generate(*given))
            steps[-1].argmax(-1)
        return {f"the logits of token {number}": x for number, x in enumerate(steps, 1)}

    return program


def _check(prepare: Callable[[], Program], run: Run, dtype: torch.dtype) -> None:
    run.require(torch.float32, torch.int64)
    if dtype != torch.float32 and not _has_autocast(run.device, dtype):
        raise SkipTest(f"{run.device.type} has no autocast to that dtype")
    run.step("cpu")
    program = prepare()

    def on(device: torch.device, recorder: Recorder | None = None, widen: bool = False) -> Results:
        is_on = dtype != torch.float32 and not widen
        autocast: Around = functools.partial(torch.autocast, device.type, dtype)
        results = program(
            Mover(device, widen=widen),
            autocast if is_on else contextlib.nullcontext,
            lambda: recorder or contextlib.nullcontext(),
        )
        return {name: tensor.detach().cpu().double() for name, tensor in results.items()}

    with without_onednn():  # So that the yardstick is the same on every processor.
        on_cpu, exact = on(_CPU, recorder := Recorder(_CPU)), on(_CPU, widen=True)
    if not _judge_calls(recorder.calls, run):
        return
    run.step("end to end")
    least = (200 if dtype == torch.float32 else 4) * torch.finfo(dtype).eps
    for name, found in on(run.device).items():
        ours, theirs = _error(found, exact[name]), _error(on_cpu[name], exact[name])
        if not ours <= _TIMES_THE_CPU * theirs + least:
            on(run.device, again := Recorder(run.device))
            raise Wrong(
                f"{name}: off from float64 by {ours:.2g} of its size, and on the CPU by "
                f"{theirs:.2g}; each op is right alone, and "
                + _first_to_drift(again.calls, recorder.calls, least)
            )
        run.compared += 1


def _judge_calls(calls: list[Call], run: Run) -> bool:
    """Returns whether the whole model is to run too. That is the last sample."""
    distinct: dict[str, Call] = {}
    for call in calls:
        distinct.setdefault(str(call), call)
    makers: Iterator[Callable[[], Call | None]]
    makers = (functools.partial(lambda call: call, call) for call in [*distinct.values(), None])
    for call in run.derived(makers, lambda call: str(call or "")):
        run.preface = f"the first op that diverges is {call.name}: " if call else ""
        if call is None:
            return True
        rules = Rules(call.dtype or torch.float32, sums=True, least_share=1e-2)
        judge_call(run, call.function, call.without_autocast(), rules)
    return False


def _first_to_drift(ours: list[Call], theirs: list[Call], least: float) -> str:
    for found, expected in zip(ours, theirs, strict=False):
        pairs = zip(found.results, expected.results, strict=False)
        if found.name == expected.name and any(
            a.shape != b.shape or not _error(a.double(), b.double()) <= 4 * least for a, b in pairs
        ):
            return f"the first op that diverges in the model is {expected}"
    return "none diverges in the first forward pass, so look at backward and at later steps"


def _error(found: torch.Tensor, exact: torch.Tensor) -> float:
    gaps = (found - exact).where(found != exact, 0)
    return float(gaps.norm() / exact.nan_to_num(0, 0, 0).norm().clamp(min=1e-30))


def _has_autocast(device: torch.device, dtype: torch.dtype) -> bool:
    try:
        with torch.autocast(device.type, dtype):
            return torch.is_autocast_enabled(device.type)
    except (RuntimeError, AssertionError):
        return False
