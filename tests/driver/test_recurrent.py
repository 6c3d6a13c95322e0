import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from support import (
    SUMMED_IN_FLOAT32,
    assert_matches,
    assert_near_float64,
    assert_same_as_cpu,
    launches,
)

kinds = pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
KERNELS = {"recurrent_forward", "recurrent_backward"}


def data(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


class Calling(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, *inputs):
        return self.call(self.layer, *inputs)


@kinds
@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
@pytest.mark.parametrize(
    ("hidden", "steps", "batch", "options"),
    [
        (5, 4, 1, {"bias": False}),
        (21, 30, 13, {"bidirectional": True, "num_layers": 2, "batch_first": True}),
        (290, 3, 2, {}),
    ],
)
def test_values_and_gradients(kind, hidden, steps, batch, options, dtype):
    layer = kind(7, hidden, **options, dtype=dtype)
    x = data(*((batch, steps) if layer.batch_first else (steps, batch)), 7, dtype=dtype)
    h, c = (
        data(layer.num_layers * (1 + layer.bidirectional), batch, hidden, dtype=dtype) for _ in "hc"
    )
    with launches() as names:
        state = (h, c) if kind is nn.LSTM else h
        assert_near_float64(layer, x, state, ulps=16 if dtype.itemsize == 4 else 3)
    assert set(names) >= KERNELS


def run_packed(layer, x):
    lengths = torch.arange(x.shape[1]) * 7 % len(x) + 1
    output, state = layer(pack_padded_sequence(x, lengths, enforce_sorted=False))
    return output.data, state


@kinds
def test_packed_sequences_in_both_directions(kind):
    model = Calling(kind(3, 10, 2, bidirectional=True), run_packed)
    with launches() as names:
        assert_near_float64(model, data(30, 20, 3), ulps=16)
    assert set(names) >= KERNELS


def penalty(layer, x):
    (grad,) = torch.autograd.grad(run_packed(layer, x)[0].square().sum(), x, create_graph=True)
    return grad


def counted(layer, x):
    with FlopCounterMode(display=False):
        return layer(x)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_a_plain_rnn_multiplies_its_whole_input_at_once(nonlinearity):
    layer = nn.RNN(3, 10, 2, nonlinearity, bidirectional=True)
    assert_near_float64(Calling(layer, run_packed), data(30, 20, 3), ulps=16)
    with launches() as names:
        layer.mydev()(data(30, 20, 3).mydev())
    assert names.count("matmul") == 4 * (30 + 1)


@kinds
@pytest.mark.parametrize(
    "call",
    [
        penalty,
        counted,
        lambda layer, x: layer(x)[0].mul_(2),
        lambda layer, x: layer(x)[1],
        lambda layer, x: layer(x[:, 0]),
        lambda layer, x: checkpoint(layer, x, use_reentrant=False),
        lambda layer, x: torch.func.grad(lambda x: layer(x)[0].square().sum())(x),
    ],
    ids=["second derivative", "mode", "in place", "state", "unbatched", "checkpoint", "func"],
)
def test_other_ways_to_call_it(kind, call):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        assert_same_as_cpu(Calling(kind(3, 4, 2, bidirectional=True), call), data(5, 3, 3))


@kinds
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_keeps_little_more_than_its_output(kind, mode):
    layer, x = kind(8, 32), torch.randn(400, 8, 8)
    expected, layer, x = layer(x), layer.mydev(), x.mydev()
    torch.mydev.reset_peak_memory_stats()
    before = torch.mydev.memory_allocated()
    with mode():
        found = layer(x)
    assert torch.mydev.max_memory_allocated() - before < 2 * found[0].nbytes
    assert_matches(found, expected)


@kinds
def test_autocast_gives_its_dtype(kind):
    layer, x = kind(3, 4), torch.randn(5, 2, 3)
    with torch.autocast("mydev", torch.float16), launches() as names:
        output = copy.deepcopy(layer).mydev()(x.mydev())[0]
    assert "recurrent_forward" in names
    assert_matches(output, layer(x)[0].half(), rtol=0, atol=2e-3)


def test_dropout_is_between_layers_and_only_in_training():
    layer, x = nn.GRU(3, 4, 2, dropout=1).mydev(), torch.randn(2, 5, 2, 3).mydev()
    assert torch.equal(layer(x[0])[0], layer(x[1])[0])
    assert layer(x[0])[0].all()
    assert not torch.equal(layer.eval()(x[0])[0], layer(x[1])[0])


@kinds
@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:.*LeafSpec")
def test_export_keeps_the_op_and_decomposes_it_as_for_the_cpu(kind):
    layer, x = kind(3, 4), torch.randn(3, 2, 3)
    expected, program = layer(x), torch.export.export(layer.mydev(), (x.mydev(),))
    assert f"aten.{kind.__name__.lower()}.input" in program.graph_module.code
    decomposed = program.run_decompositions()
    assert "_thnn" not in decomposed.graph_module.code
    assert_matches(decomposed.module()(x.mydev()), expected)
