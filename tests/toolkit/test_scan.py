"""scan gives the plain loop's results and gradients, with few states."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from support.memory import peak_bytes
from torch_mydev.autograd import Cast, Offload, iterate, save_policy, scan


def loop(step, state, xs, reverse=False, **_):
    ys = {}
    for i in sorted(range(len(tree_leaves(xs)[0])), reverse=reverse):
        state, ys[i] = step(state, tree_map(lambda x, i=i: x[i], xs))
    stack = lambda *y: torch.stack(list(map(torch.as_tensor, y)))  # noqa: E731
    return state, tree_map(stack, *(ys[i] for i in sorted(ys))) if ys[0] is not None else None


def outcome(run, step, init, xs, sources, **options):
    torch.manual_seed(1)
    results = run(step, init, xs, **options)
    loss = sum(t.sin().sum() for t in tree_leaves(results) if getattr(t, "requires_grad", False))
    return results, torch.autograd.grad(loss, sources)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("checkpoints", [None, 1])
def test_a_cell_with_inputs_outputs_and_a_nested_state(device, reverse, checkpoints):
    cell, inputs = (
        nn.LSTMCell(3, 4).to(device),
        torch.randn(11, 2, 3, device=device).requires_grad_(),
    )

    def step(state, x):
        h, c = cell(F.dropout(x["input"]) * x["index"], state["cell"])
        return {"count": state["count"] + 1, "cell": (h, c)}, (h * state["count"], x["index"])

    init = {"cell": (torch.zeros(2, 4, device=device),) * 2, "count": 0}
    arguments = step, init, {"input": inputs, "index": range(11)}, [inputs, cell.weight_hh]
    options = {"reverse": reverse, "checkpoints": checkpoints}
    assert_close(outcome(scan, *arguments, **options), outcome(loop, *arguments, **options))


def test_an_output_is_safe_from_a_step_that_works_in_place():
    x = torch.ones(2, requires_grad=True)
    last, ys = scan(lambda state, _: (state.mul_(2), state), x, length=3)
    assert last.tolist() == [8, 8] and ys[:, 0].tolist() == [2, 4, 8]
    assert torch.autograd.grad(ys.sum(), x)[0].tolist() == [14, 14]


def test_no_steps_and_no_autograd():
    assert_close(
        scan(lambda s, x: (s + x, s), torch.ones(2), torch.ones(0, 2)), (torch.ones(2), None)
    )
    with torch.no_grad():
        assert scan(lambda s, x: (s + x, s), torch.ones(()), torch.ones(3))[1].tolist() == [1, 2, 3]


def test_derivatives_of_any_order_and_mode():
    def function(init, xs):
        return scan(lambda s, x: ((s * x).sin(), s.square()), init, xs)

    tensors = [torch.randn(n, dtype=torch.float64, requires_grad=True) for n in ((2,), (4, 2))]
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors)


@pytest.mark.parametrize("is_functional", [False, True])
def test_an_inverse_meets_dropout_in_another_order(device, is_functional):
    def part():
        return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh(), nn.Dropout(0.2))

    blocks = nn.ModuleList(nn.ModuleList([part(), part()]) for _ in range(4)).to(device)

    def half(block, i, x):
        if not is_functional:
            return block[i](x)
        y = F.dropout(block[0][0](x), 0.3)
        return y * torch.bernoulli(torch.full_like(y, 0.7))

    def step(state, block):
        a = state[0] + half(block, 0, state[1])
        return (a, state[1] + half(block, 1, a)), None

    def undo(state, block):
        b = state[1] - half(block, 1, state[0])
        return state[0] - half(block, 0, b), b

    arguments = (
        step,
        tuple(torch.randn(2, 16, 8, device=device)),
        blocks,
        [b[0][0].weight for b in blocks],
    )
    assert_close(
        outcome(scan, *arguments, inverse=undo), outcome(loop, *arguments), rtol=1e-4, atol=1e-4
    )


def test_memory_does_not_grow_with_the_steps():
    weight, state = (torch.randn(n, 64, device="mydev", requires_grad=True) for n in (64, 2048))
    losses = []

    def step(x):
        losses.append(x.square().mean())
        return (x @ weight).tanh()

    def by_scan():
        scan(lambda x, _: ((x @ weight).tanh(), x.square().mean()), state, length=60)[
            1
        ].sum().backward()

    def by_list():
        iterate(step, state, 60)
        sum(losses).backward()

    assert max(map(peak_bytes, (by_scan, by_list))) < 20 * state.nbytes
    assert len(losses) == 60


@pytest.mark.parametrize(
    ("keys", "default", "held", "tolerance"),
    [
        ({}, Offload(), 0, 0),
        ({}, Cast(torch.bfloat16), 1, 0),
        ({iterate: Cast(torch.bfloat16)}, None, 0.5, 0.02),
    ],
)
def test_stored_states_follow_the_policy(keys, default, held, tolerance):
    x = torch.randn(256, 256, device="mydev", requires_grad=True)
    (expected,) = torch.autograd.grad(iterate(torch.sin, x, 40).sum(), x)
    before = torch.mydev.memory_allocated()
    with save_policy(keys, default):
        y = iterate(torch.sin, x, 40, checkpoints=20)
    states = (torch.mydev.memory_allocated() - before) / x.nbytes - 1
    assert 20 * held <= states <= 20 * held + (6 if held == 0 else 0.1)
    assert torch.autograd.grad(y.sum(), x)[0].dist(expected) <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"xs": None}, "one number of steps"),
        ({"length": 4}, r"one number of steps, not \[3, 4\]"),
        ({"xs": [0.1, 0.2]}, "A list or tuple counts as several parts"),
        ({"init": {"t": 0}}, "the state must be a tensor"),
        ({"step": lambda s, x: s}, "must return a pair"),
        ({"step": lambda s, x: ({"y": s["x"]}, None)}, "must keep the state's keys"),
        ({"step": lambda s, x: (s, (x,) * x)}, "same structure"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"step": lambda s, x: (s, x), "init": {"x": torch.ones(2)}, "xs": range(3)}
    with pytest.raises((TypeError, ValueError), match=message):
        scan(**arguments | change)
