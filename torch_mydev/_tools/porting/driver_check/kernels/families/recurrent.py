"""The steps of an LSTM or a GRU."""

import math

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import Case, Draw, Output, widened
from torch_mydev._tools.porting.driver_check.kernels.entry import Cases

# The gates, the hidden size, and each step's rows.
_SIZES = [(7, [3, 3, 3]), (1, [1]), (33, [5, 4, 4, 1]), (16, [2, 2]), (5, [4, 2, 1])]
_SMALL = [(gates, *each) for each in _SIZES for gates in (4, 3)]
_LARGE = [(4, 131, [37, 37, 20]), (3, 259, [19, 18, 3])]


class _Layer:
    """Draws the inputs, and takes the steps in float64."""

    def __init__(self, d: Draw, gates: int, hidden: int, steps: list[int]) -> None:
        self.d, self.is_lstm, self.hidden = d, gates == 4, hidden
        self.projected = d.randn(sum(steps), gates * hidden)
        self.weight = d.input(d.normal([gates * hidden, hidden]) / math.sqrt(hidden))
        self.bias = d.maybe(d.randn(gates * hidden))
        self.states = [d.randn(steps[0], hidden, dtype=d.wide) for _ in range(gates - 2)]
        self.scalars = [d.pick(0, 1), *steps]
        self.spans = [slice(sum(steps[:i]), sum(steps[: i + 1])) for i in range(len(steps))]
        self.spans = self.spans[::-1] if self.scalars[0] else self.spans

        self.last = [state.double().clone() for state in self.states]
        self.gates = self.projected.double().clone()
        self.output, self.previous, self.kept = torch.empty(3, sum(steps), hidden).double()
        for span in self.spans:
            self._step(span, *(state[: span.stop - span.start] for state in self.last))

    def _step(self, span: slice, h: Tensor, c: Tensor | None = None) -> None:
        self.previous[span] = h
        shares = (h @ self.weight.double().T + widened(self.bias)).split(self.hidden, 1)
        gates = self.gates[span].split(self.hidden, 1)
        for number, (gate, share) in enumerate(zip(gates, shares, strict=True)):
            gate += gates[0] * share if number == 2 and c is None else share
            gate.copy_(gate.tanh() if number == 2 else gate.sigmoid())
        if c is None:
            self.kept[span] = shares[2]
            h.copy_(gates[2].lerp(h, gates[1]))
        else:
            self.kept[span] = c
            c.copy_(gates[1] * c + gates[0] * gates[2])
            h.copy_(gates[3] * c.tanh())
        self.output[span] = h

    def step_back(
        self, span: slice, grad: Tensor, of_h: Tensor, of_c: Tensor | None = None
    ) -> Tensor:
        """Updates the states' gradients, and stacks those of the two shares of the gates."""
        gates, kept, grad = self.gates[span].split(self.hidden, 1), self.kept[span], grad + of_h
        if of_c is None:
            reset, update, new = gates
            of_new = grad * (1 - update) * (1 - new**2)
            of_update = grad * (self.previous[span] - new) * update * (1 - update)
            parts = [of_new * kept * reset * (1 - reset), of_update]
            shares = [torch.cat([*parts, last], 1) for last in (of_new, of_new * reset)]
            of_h.copy_(grad * update)
        else:
            enter, forget, new, out = gates
            shown = (forget * kept + enter * new).tanh()
            of_c += grad * out * (1 - shown**2)
            parts = [of_c * new * enter * (1 - enter), of_c * kept * forget * (1 - forget)]
            parts += [of_c * enter * (1 - new**2), grad * shown * out * (1 - out)]
            shares = [torch.cat(parts, 1)] * 2
            of_c *= forget
            of_h.zero_()
        of_h += shares[1] @ self.weight.double()
        return torch.stack(shares)

    def near(self, want: Tensor, unit: float, over: Tensor | None = None) -> Output:
        """Each step mixes all of a row, so its errors go by `unit`, the largest value in play."""
        # The h that is multiplied, and what backward gets, may be rounded to the kernel's dtype.
        slack = math.sqrt(len(self.spans)) * torch.finfo(self.d.dtype).eps * unit
        size = len(self.spans) * unit * math.sqrt(self.hidden)
        return self.d.near(want, size, self.hidden, over=over, slack=slack)

    def case(self, keeps: bool) -> Case:
        unit = max(1.0, *(float(state.abs().max()) for state in self.states))
        states = [self.near(x, unit, old) for x, old in zip(self.last, self.states, strict=True)]
        kept = [
            self.near(self.gates, unit, self.projected),
            self.near(self.previous, unit),
            Output(self.d.blank(self.kept.shape), None),
        ]
        inputs = [self.projected, self.weight, self.bias, *[*self.states, None][:2]]
        outputs = [self.near(self.output, unit), *[*states, None][:2]]
        return Case(inputs, [*outputs, *(kept if keeps else [None] * 3)], self.scalars)


def _forward(d: Draw, gates: int, hidden: int, steps: list[int]) -> Case:
    return _Layer(d, gates, hidden, steps).case(keeps=d.pick(True, False))


def _backward(d: Draw, gates: int, hidden: int, steps: list[int]) -> Case:
    layer = _Layer(d, gates, hidden, steps)
    # Only the driver's own forward knows what `kept` holds.
    saved = [d.lay_out(x) for x in d.run("recurrent_forward", layer.case(keeps=True))[-3:]]
    grad = d.randn(sum(steps), hidden)
    given = [d.randn(steps[0], hidden, dtype=d.wide) for _ in layer.states]
    of_states = [x.double().clone() for x in given]
    of_shares = torch.empty(2, *layer.gates.shape).double()
    for span in reversed(layer.spans):
        rows = (x[: span.stop - span.start] for x in of_states)
        of_shares[:, span] = layer.step_back(span, grad[span].double(), *rows)

    unit = max(float(x.abs().max()) for x in (grad, *given, *of_states, of_shares))
    states = [layer.near(x, unit, old) for x, old in zip(of_states, given, strict=True)]
    of_hidden = None if layer.is_lstm else layer.near(of_shares[1], unit)
    outputs = [*[*states, None][:2], layer.near(of_shares[0], unit), of_hidden]
    return Case([grad, layer.weight, *saved, *[*given, None][:2]], outputs, layer.scalars)


FORWARD = Cases(_forward, _SMALL, _LARGE)
BACKWARD = Cases(_backward, _SMALL, _LARGE)
