"""A failed trial as a program in plain torch, which is tried before it is handed out."""

import contextlib
import re
import textwrap
import warnings
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from torch_mydev.conformance._explaining.literals import with_drawn_values
from torch_mydev.conformance._explaining.tracing import Trace
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.snapshots import Anywhere
from torch_mydev.conformance._judging.trees import leaves, mapped, tensors_in

_CLOSE = """
torch.testing.assert_close(
    run({device!r}), run("cpu"), {tolerance}equal_nan=True, check_device=False
)
"""
_ON_THE_DEVICE = """for result in run({device!r}):
    assert result is None or result.device == torch.device({device!r}), result.device
"""
_EQUAL = """
found, expected = run({device!r}), run("cpu")
assert found == expected, (found, expected)
"""
_SEEDED = """
torch.manual_seed(1)
first = run({device!r})
torch.manual_seed(1)
torch.testing.assert_close(run({device!r}), first, equal_nan=True)
"""
_DRAWN = """
def draws(device):
    return torch.stack([run(device)[0].detach().cpu().flatten().double() for _ in range(200)])


torch.manual_seed(0)
found, expected = draws({device!r}), draws("cpu")
assert len(found.unique(dim=0)) > len(expected.unique(dim=0)) // 2, "the draws repeat"
assert found.diff().eq(0).double().mean().nan_to_num() <= (
    expected.diff().eq(0).double().mean().nan_to_num() + 0.25
), "neighbours are equal"
marks = expected.flatten()[:1000].quantile(torch.linspace(0.05, 0.95, 10).double())
shares = [(values.view(-1, 1) <= marks).double().mean(0) for values in (found, expected)]
torch.testing.assert_close(*shares, rtol=0, atol=max(0.03, 3 / found.numel() ** 0.5))
"""
_CALLED = """
for result in run({device!r}):
    print(result if result is None else result.cpu())
"""
_RAISES = """
try:
    run("cpu")
except Exception as error:
    expected = error
try:
    [result.cpu() for result in run({device!r})]
except Exception as error:
    assert repr(error) == repr(expected), f"the CPU raises {{expected!r}}"
else:
    raise AssertionError(f"the CPU raises {{expected!r}}")
"""


def program_for(run: Run, error: Exception) -> str | None:
    """All but its imports. None if the failure is in no trial, or the program does not show it."""
    try:
        program = _program(run, error)
    except Exception:
        return None
    # A tolerance fits only the values that it was measured on.
    shorter = [] if getattr(error, "fault", None) else [with_drawn_values(program)]
    kind = AssertionError if isinstance(error, Wrong) else type(error)
    return next((p for p in dict.fromkeys([*shorter, program]) if _raises(p, kind)), None)


def _raises(program: str, kind: type[Exception]) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            exec(program, {"torch": torch, "print": lambda *_: None})
    except Exception as raised:
        return isinstance(raised, kind)
    return False


def program_that_dies(run: Run, device: torch.device) -> str:
    """It makes every outcome of the trial that is about to start."""
    trace, outcomes = _traced(run, until=None)
    results = [
        tensor for name in outcomes if name != "inputs" for tensor in _tensors(outcomes[name])
    ]
    return _function(trace, results, trace.source_of(results)) + _CALLED.format(device=str(device))


def _program(run: Run, error: Exception) -> str:
    device, name = str(run.device), run.outcome
    trace, outcomes = _traced(run, until=name)
    if name == "errors":
        return _function(trace, [], "[]", ends_in_error=True) + _RAISES.format(device=device)
    results = _tensors(outcomes.get(name)) or _tensors(outcomes.get("values"))
    listed = trace.source_of(results)
    if not isinstance(error, Wrong):
        return _function(trace, results, listed) + _CALLED.format(device=device)
    if name in ("seeding", "distribution"):
        ending = _SEEDED if name == "seeding" else _DRAWN
        return _function(trace, results, listed) + ending.format(device=device)
    if name == "aliasing":
        inputs = _tensors(outcomes["inputs"]) if run.check != "out=" else results
        pairs = f"for y in {listed} for x in {trace.source_of(inputs)}"
        function = _function(trace, results + inputs, f"[torch._C._is_alias_of(y, x) {pairs}]")
        return function + _EQUAL.format(device=device)
    if name == "strides" or (error.fault and error.fault.is_in_signs):
        trait = "y.stride()" if name == "strides" else "y.cpu()[y.cpu() == 0].signbit().tolist()"
        return _function(trace, results, f"[{trait} for y in {listed}]") + _EQUAL.format(
            device=device
        )
    if error.fault is None:
        ending = _CLOSE.format(device=device, tolerance="") + _ON_THE_DEVICE.format(device=device)
        return _function(trace, results, listed) + ending
    tolerance = "rtol={:.2g}, atol={:.2g}, ".format(*error.fault.tolerance)
    return _function(trace, results, listed) + _CLOSE.format(device=device, tolerance=tolerance)


def _traced(run: Run, until: str | None) -> tuple[Trace, dict[str, Any]]:
    assert run.trial is not None
    outcomes = {}
    with warnings.catch_warnings(), contextlib.suppress(Exception), Trace() as trace:
        warnings.simplefilter("ignore")
        for name, outcome in run.trial(trace.mover):
            outcomes[name] = outcome
            if name == until:
                break
    return trace, outcomes


def _tensors(outcome: Any) -> list[torch.Tensor]:
    bare = mapped(lambda leaf: leaf.value if isinstance(leaf, Anywhere) else leaf, outcome)
    return tensors_in([x.data if isinstance(x, PackedSequence) else x for x in leaves(bare)])


def _function(trace: Trace, needed: list[torch.Tensor], result: str, **options: bool) -> str:
    body = "\n".join([*trace.body(needed, **options), f"return {result}"])
    numbers: dict[str, dict[str, int]] = {"x": {}, "y": {}}

    def renumber(name: re.Match[str]) -> str:
        return f"{name[1]}{numbers[name[1]].setdefault(name[2], len(numbers[name[1]]))}"

    body = re.sub(r"\b([xy])_(\d+)_", renumber, body)
    return f"\n\ndef run(device):\n{textwrap.indent(body, '    ')}\n\n"
