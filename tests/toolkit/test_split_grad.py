import copy
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support import launches
from torch_mydev.nn import SplitGradConv2d, split_grad
from torch_mydev.ops import split_grad_conv2d

LAYERS = {
    "conv2d": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=(1, 2), groups=2), (2, 4, 7, 7)),
    "unbatched": (lambda: nn.Conv2d(4, 6, 3, bias=False, padding="valid"), (4, 7, 7)),
    "same": (lambda: nn.Conv2d(4, 6, (2, 4), padding="same", dilation=(1, 3)), (2, 4, 7, 12)),
    "reflect": (lambda: nn.Conv2d(4, 6, 4, padding="same", padding_mode="reflect"), (2, 4, 7, 7)),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, padding=2, padding_mode="circular"), (2, 4, 7)),
    "conv3d": (lambda: nn.Conv3d(2, 3, 2), (2, 2, 4, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1), (2, 4, 5, 5)),
    "linear": (lambda: nn.Linear(4, 6), (2, 3, 4)),
    "vector": (lambda: nn.Linear(4, 6, bias=False), (4,)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("for_input", "for_weight"),
    [
        (torch.sign, torch.tanh),
        (torch.Tensor.sign_, torch.Tensor.tanh_),
        (torch.Tensor.sign_, None),
        (None, None),
    ],
)
def test_each_gradient_comes_from_its_own_dy(device, name, for_input, for_weight):
    make, shape = LAYERS[name]
    stock = make().to(device, torch.float64)
    ours = split_grad(copy.deepcopy(stock), for_input, for_weight)
    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    y = stock(x)
    dy = torch.randn_like(y)
    original = dy.clone()

    def expected(function, sources):
        return torch.autograd.grad(
            y, sources, function(dy.clone()) if function else dy, retain_graph=True
        )

    assert_close(ours(x), y)
    actual = torch.autograd.grad(ours(x).add_(1), [x, *ours.parameters()], dy)
    assert_close(actual, expected(for_input, x) + expected(for_weight, list(stock.parameters())))
    assert torch.equal(dy, original)


def test_in_place_function_on_a_broadcast_dy(device):
    x, weight = (
        torch.ones(1, 1, 2, 2, device=device, requires_grad=True),
        torch.ones(1, 1, 1, 1, device=device),
    )
    split_grad_conv2d(x, weight, input_grad_fn=torch.Tensor.neg_).sum().backward()
    assert x.grad.eq(-1).all()


@pytest.mark.parametrize("function", [None, lambda dy: dy])
def test_identity_functions_pass_gradcheck(device, function):
    shapes = (1, 2, 4, 4), (3, 2, 2, 2), (3,)
    tensors = [
        torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes
    ]

    def conv(*tensors):
        return split_grad_conv2d(
            *tensors, padding=1, input_grad_fn=function, weight_grad_fn=function
        )

    assert torch.autograd.gradcheck(conv, tensors)
    assert torch.autograd.gradgradcheck(conv, tensors)


@pytest.mark.parametrize("needed", ["input", "weight", "both"])
def test_only_needed_gradients_are_computed(needed):
    x = torch.randn(1, 2, 4, 4, device="mydev", requires_grad=needed != "weight")
    weight = torch.randn(3, 2, 2, 2, device="mydev", requires_grad=needed != "input")
    calls = []
    functions = {
        f"{n}_grad_fn": lambda dy, n=n: (calls.append(n), dy)[1] for n in ("input", "weight")
    }
    y = split_grad_conv2d(x, weight, **functions)
    dy = torch.ones_like(y)
    with launches() as names:
        y.backward(dy)
    assert calls == (["input", "weight"] if needed == "both" else [needed])
    assert [n for n in names if "convolution" in n] == [f"convolution_{n}_gradient" for n in calls]


def test_autocast_and_checkpoint(device):
    stock = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(inplace=True), nn.Linear(3, 2)).to(device)
    ours, x = split_grad(copy.deepcopy(stock)), torch.randn(2, 2, 5, 5, device=device)
    for model in (stock, ours):
        with torch.autocast(device, torch.bfloat16):
            y = checkpoint(model, x, use_reentrant=False)
        assert y.dtype == torch.bfloat16
        y.float().square().sum().backward()
    assert_close(
        [p.grad.bfloat16() for p in ours.parameters()],
        [p.grad.bfloat16() for p in stock.parameters()],
    )


def test_module_is_a_drop_in():
    stock, ours = nn.Conv2d(2, 3, 3), SplitGradConv2d(2, 3, 3, weight_grad_fn=torch.neg)
    ours.load_state_dict(stock.state_dict())
    ours, x = pickle.loads(pickle.dumps(ours)), torch.randn(1, 2, 5, 5)
    for conv in (stock, ours):
        conv(x).sum().backward()
    assert isinstance(ours, nn.Conv2d)
    assert_close(ours.weight.grad, -stock.weight.grad)


def test_conversion_keeps_parameters_and_names_what_it_leaves():
    model = nn.TransformerEncoderLayer(4, 2, 8)
    parameters = list(model.parameters())
    with pytest.warns(UserWarning, match=r"self_attn\.out_proj"):
        assert split_grad(model, None, torch.zeros_like) is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    model(torch.randn(3, 4)).square().sum().backward()
    assert not model.linear1.weight.grad.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_grad_fn": 3}, "input_grad_fn must be a function"),
        ({"weight_grad_fn": lambda dy: None}, "weight_grad_fn must return a tensor"),
        ({"weight_grad_fn": torch.sum}, "weight_grad_fn must return a tensor"),
        ({"padding": "same", "stride": 2}, "padding 'same'"),
        ({"stride": (1, 1, 1)}, "stride must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    x, weight = torch.ones(1, 1, 3, 3), torch.ones(1, 1, 2, 2, requires_grad=True)
    with pytest.raises((TypeError, ValueError), match=message):
        split_grad_conv2d(x, weight, **options).sum().backward()


def test_frozen_linear_layer_does_not_save_its_input():
    layer, x = split_grad(nn.Linear(4, 4).requires_grad_(False)), torch.ones(4, requires_grad=True)
    hidden = x * 1
    hidden += layer(hidden)
    hidden.sum().backward()
    assert_close(x.grad, 1 + layer.weight.sum(0))


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize(("inputs", "outputs"), [(0, 3), (3, 0)])
def test_a_linear_layer_may_have_no_features(device, inputs, outputs):
    x = torch.randn(2, 4, inputs, device=device, requires_grad=True)
    layer = nn.Linear(inputs, outputs, bias=False, device=device)
    y, sources = split_grad(layer, torch.neg, torch.neg)(x), (x, layer.weight)
    for grad, source in zip(torch.autograd.grad(y.sum(), sources), sources, strict=True):
        assert torch.equal(grad, torch.zeros_like(source))


@pytest.mark.parametrize("name", ["unbatched", "linear"])
def test_the_functions_apply_under_torch_func_and_leave_tangents_alone(device, name):
    make, shape = LAYERS[name]
    stock = make().to(device)
    ours = split_grad(copy.deepcopy(stock), torch.neg, lambda dy: 3 * dy)
    x, weight = torch.randn(2, *shape, device=device), stock.weight.detach()

    def gradients(layer):
        def loss(x, weight):
            return torch.func.functional_call(layer, {"weight": weight}, x).add_(1).sin().sum()

        return torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(x, weight)

    dx, dw = gradients(stock)
    assert_close(gradients(ours), (-dx, 3 * dw))
    assert_close(*(torch.func.jvp(layer, (x,), (x.cos(),)) for layer in (ours, stock)))


TRACERS = {
    "decomposed": lambda layer, x: torch.export.export(layer, (x,)).run_decompositions().module(),
    "make_fx": lambda layer, x: make_fx(layer)(x),
}


@pytest.mark.parametrize("name", TRACERS)
def test_a_traced_program_has_the_forward_and_refuses_backward(name):
    layer, x = SplitGradConv2d(2, 2, 3, weight_grad_fn=torch.sign), torch.randn(1, 2, 5, 5)
    output = TRACERS[name](layer, x)(x)
    assert_close(output, layer(x))
    with pytest.raises(RuntimeError, match="does not hold the gradient functions"):
        output.sum().backward()


def test_a_program_exported_for_inference_has_only_torchs_ops():
    layer = SplitGradConv2d(2, 2, 3, weight_grad_fn=torch.sign)
    with torch.no_grad():
        program = torch.export.export(layer, (torch.randn(1, 2, 5, 5),))
    assert "torch_mydev" not in program.graph_module.code


def test_a_compiled_layer_refuses_double_backward():
    layer, x = SplitGradConv2d(2, 2, 3), torch.randn(1, 2, 5, 5, requires_grad=True)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(torch.compile(layer, backend="eager")(x).sum(), x, create_graph=True)


def test_forward_mode_over_vmap(device):
    x, weight = torch.randn(1, 1, 4, 4, device=device), torch.randn(1, 1, 2, 2, device=device)
    found = [
        torch.func.jacfwd(torch.func.jacfwd(lambda x, conv=conv: conv(x, weight).sin().sum()))(x)
        for conv in (split_grad_conv2d, torch.conv2d)
    ]
    assert_close(*found)
