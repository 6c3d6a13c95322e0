"""The toolkit's ops under torch.library.opcheck, torch.compile and torch.export."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from support import assert_matches
from torch_mydev import ops
from torch_mydev.nn import split_grad

CALLS = {
    "cdist_softmax": lambda a, b: ops.cdist_softmax(a, b, 1, -2),
    "cdist_softmax_matmul": lambda a, b: ops.cdist_softmax_matmul(a, b, b.sin()),
    "cdist_softmax_topk": lambda a, b: ops.cdist_softmax_topk(a, b, 2, scale=0.5),
    "cdist_logsumexp": lambda a, b: ops.cdist_logsumexp(
        a, b, scale=b[0, 0], mask=b[:, 1], is_causal=True
    ).div(16),
    "linear_cross_entropy": lambda a, b: ops.linear_cross_entropy(
        a, b, a.argmax(1), linear_bias=b[:, 0]
    ),
    "linear_cross_entropy of rows": lambda a, b: ops.linear_cross_entropy(
        a, b, (a @ b.T).softmax(1), reduction="none"
    ),
    "split_grad_conv2d": lambda a, b: ops.split_grad_conv2d(
        a[None, None], b[None, None, :2, :2], input_grad_fn=torch.neg, weight_grad_fn=torch.sign
    ),
}


def run(function, device, rows=7):
    torch.manual_seed(0)
    a, b = (torch.randn(count, 3).to(device).requires_grad_() for count in (rows, 5))
    results = tree_leaves(function(a, b))
    return results, torch.autograd.grad(results[0].sin().sum(), (a, b))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "torch_mydev":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["mydev", "cpu"])
@pytest.mark.parametrize("name", list(CALLS)[:-1])
def test_each_op_passes_opcheck(name, device):
    with Recorder() as recorder:
        run(CALLS[name], device)
    (forward, arguments), *backward = recorder.calls
    if name.startswith("linear_cross_entropy"):  # Under autograd, its op calls the sweep.
        forward = torch.ops.torch_mydev.linear_cross_entropy.default
        reduction = "none" if name.endswith("rows") else "mean"
        arguments, backward = (*arguments[:5], reduction, *arguments[7:]), recorder.calls

    def leaves(arguments, with_grad):
        return tree_map_only(
            torch.Tensor,
            lambda t: t.detach().clone().requires_grad_(with_grad and t.requires_grad),
            arguments,
        )

    # torch's check of the autograd registration refuses devices that it does not know. That
    # registration is one for all devices, so the CPU's run covers it.
    checks = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += ["test_autograd_registration"] if device == "cpu" else []
    torch.library.opcheck(forward, leaves(arguments, True), test_utils=checks)
    for op, arguments in backward:
        torch.library.opcheck(op, leaves(arguments, False), test_utils=checks)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_each_compiles_whole(name, dynamic):
    compiled = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for rows in (7, 9):
        assert_matches(run(compiled, "mydev", rows), run(CALLS[name], "cpu", rows))


def test_all_run_in_one_inductor_graph():
    def everything(a, b):
        return sum(tree_leaves(call(a, b))[0].square().mean() for call in CALLS.values())

    compiled = torch.compile(everything, fullgraph=True)
    assert_matches(run(compiled, "mydev"), run(everything, "cpu"))


def test_linear_cross_entropy_compiles_under_autocast():
    def loss(a, b):
        with torch.autocast(a.device.type, torch.bfloat16):
            return CALLS["linear_cross_entropy"](a, b)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run(compiled, "mydev"), run(loss, "mydev"))


def test_a_converted_model_compiles_whole():
    def layer(device):
        torch.manual_seed(1)
        model = split_grad(nn.Linear(3, 3), torch.neg, torch.sign).to(device)
        return lambda a, b: model(a) @ b.T

    compiled = torch.compile(layer("mydev"), backend="aot_eager", fullgraph=True)
    assert_matches(run(compiled, "mydev"), run(layer("cpu"), "cpu"))


@pytest.mark.parametrize("name", CALLS)
def test_each_exports(name):
    class Model(nn.Module):
        forward = staticmethod(CALLS[name])

    inputs = torch.randn(7, 3), torch.randn(5, 3)
    moved = tuple(tensor.to("mydev") for tensor in inputs)
    assert_matches(torch.export.export(Model(), moved).module()(*moved), CALLS[name](*inputs))


@pytest.mark.parametrize("name", CALLS)
def test_an_exported_program_has_the_same_gradients_or_refuses(name):
    class Model(nn.Module):
        forward = staticmethod(CALLS[name])

    program = torch.export.export(Model(), (torch.randn(7, 3), torch.randn(5, 3))).module()
    if name == "split_grad_conv2d":
        with pytest.raises(RuntimeError, match="does not hold the gradient functions"):
            run(program, "cpu")
    else:
        torch.testing.assert_close(run(program, "cpu"), run(CALLS[name], "cpu"))


@pytest.mark.parametrize("name", CALLS)
def test_a_second_derivative_of_a_compiled_op_is_refused(name):
    a, b = (torch.randn(rows, 3, requires_grad=True) for rows in (7, 5))
    result = tree_leaves(torch.compile(CALLS[name], backend="aot_eager")(a, b))[0]
    (slope,) = torch.autograd.grad(result.flatten()[0], a, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        (slope.square().sum() + a.sum()).backward()
