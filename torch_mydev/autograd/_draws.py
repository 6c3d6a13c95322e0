"""The random numbers of an inverse, which may meet a step's draws in another order than it did."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torch_mydev.autograd._fingerprint import Fingerprint, Meter


class Draw(NamedTuple):
    op: object
    subject: Fingerprint | None  # What it was drawn for, such as dropout's input.
    state: Tensor  # Of its generator.


class Draws(TorchDispatchMode):
    """Records a step's draws, or given those, repeats each for the tensor that it was for."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Which would import the compiler.

    def __init__(self, meter: Meter, earlier: list[Draw] | None = None) -> None:
        super().__init__()
        self.draws = list(earlier or ())
        self._meter, self._repeats = meter, earlier is not None
        self._subject: Tensor | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        # What a draw fills has no values yet, and was mostly made like the subject.
        is_data = not op._schema.is_mutable and op._schema.name != "aten::bernoulli"
        if first is not None and first.is_floating_point() and is_data:
            self._subject = first
        if torch.Tag.nondeterministic_seeded in op.tags:
            device = kwargs.get("device") or (
                torch.device("cpu") if first is None else first.device
            )
            self._before_draw(op, _Source(kwargs.get("generator"), torch.device(device)))
        return op(*args, **kwargs)

    def _before_draw(self, op: object, source: "_Source") -> None:
        subject = None if self._subject is None else self._meter(self._subject)
        if not self._repeats:
            self.draws.append(Draw(op, subject, source.get_state()))
            if subject:
                subject.read()  # So that it holds no memory on the device.
            return
        alike = [i for i, draw in enumerate(self.draws) if draw.op is op]
        close = (i for i in alike if _is_close(subject, self.draws[i].subject))
        # With nothing to go by, they come in the step's order.
        chosen = min(
            close,
            key=lambda i: _distance(subject, self.draws[i].subject),
            default=next(iter(alike), None),
        )
        if chosen is not None:
            source.set_state(self.draws.pop(chosen).state)


def _is_close(a: Fingerprint | None, b: Fingerprint | None) -> bool:
    return a is not None and b is not None and bool(a.read()) and not a.differs_from(b, [b])


def _distance(a: Any, b: Any) -> float:
    return sum(abs(x - y) for x, y in zip(a.read(), b.read(), strict=False))


class _Source(NamedTuple):
    generator: torch.Generator | None
    device: torch.device

    def get_state(self) -> Tensor:
        if self.generator is not None or self.device.type == "cpu":
            return (self.generator or torch.default_generator).get_state()
        return torch.get_device_module(self.device).get_rng_state(self.device)  # type: ignore[no-any-return]

    def set_state(self, state: Tensor) -> None:
        if self.generator is not None or self.device.type == "cpu":
            (self.generator or torch.default_generator).set_state(state)
        else:
            torch.get_device_module(self.device).set_rng_state(state, self.device)
