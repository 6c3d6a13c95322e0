"""Layers for which torch takes another path on an accelerator than on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from support import assert_matches, assert_same_as_cpu, launches


def data(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.BatchNorm2d(4), (3, 4, 5, 5)),
        (lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True), (3, 4, 5)),
        (lambda: nn.GroupNorm(2, 4), (3, 4, 5)),
        (lambda: nn.LayerNorm(5), (3, 4, 5)),
    ],
)
def test_layer_matches_cpu(make, shape, dtype):
    assert_same_as_cpu(make().to(dtype), data(*shape, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_transformer_layer_matches_cpu(dtype):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, dtype=dtype)
    assert_same_as_cpu(layer, data(5, 2, 8, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_training", [True, False])
def test_half_transformer_layer_is_as_near_float64_as_the_cpus(dtype, is_training):
    """The CPU's attention rounds its weights, and the device's does not."""
    layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, dtype=dtype)
    x = data(20, 30, 16, dtype=dtype)

    def outcome(*where):
        moved = x.detach().to(*where).requires_grad_(is_training)
        with torch.set_grad_enabled(is_training):
            y = copy.deepcopy(layer).train(is_training).to(*where)(moved)
        grads = torch.autograd.grad(y, moved, moved.detach().flip(0)) if is_training else ()
        return [t.detach().to("cpu", torch.float64) for t in (y, *grads)]

    sides = outcome("mydev"), outcome("cpu"), outcome(torch.float64)
    for found, stock, exact in zip(*sides, strict=True):
        assert (found - exact).abs().mean() < 1.1 * (stock - exact).abs().mean()


class SummedInFloat32OnTheCpu(nn.Sequential):
    """The CPU's bfloat16 convolutions round their running sums on some processors."""

    def forward(self, x):
        if not x.is_cpu or x.dtype != torch.bfloat16:
            return self[0](x)
        wide = {name: value.float() for name, value in self[0].named_parameters()}
        return torch.func.functional_call(self[0], wide, x.float()).to(x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2), (2, 4, 9)),
        (lambda: nn.Conv2d(4, 8, 3, padding="same", groups=4), (2, 4, 9, 9)),
        (lambda: nn.Conv3d(2, 3, 2, dilation=2, bias=False), (2, 2, 5, 5, 5)),
        (lambda: nn.ConvTranspose2d(4, 2, 3, stride=2, output_padding=1), (2, 4, 5, 5)),
    ],
)
def test_convolution_matches_cpu(make, shape, dtype):
    assert_same_as_cpu(SummedInFloat32OnTheCpu(make()).to(dtype), data(*shape, dtype=dtype))


def test_channels_last_convolution_keeps_its_format():
    conv = nn.Conv2d(4, 8, 3).to(memory_format=torch.channels_last)
    x = torch.randn(2, 4, 9, 9).to(memory_format=torch.channels_last)
    assert_same_as_cpu(conv, x.requires_grad_(), check_stride=True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("bias", [True, False])
def test_recurrent_layer_matches_cpu(kind, bias):
    assert_same_as_cpu(kind(3, 4, 2, bias=bias, bidirectional=True).double(), data(5, 2, 3))


def test_packed_lstm_with_projection_matches_cpu():
    class Packed(nn.LSTM):
        def forward(self, x):
            packed = pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False)
            return pad_packed_sequence(super().forward(packed)[0])[0]

    assert_same_as_cpu(Packed(3, 4, proj_size=2).double(), data(5, 3, 3))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_cell_is_twice_differentiable(kind):
    cell, x = kind(2, 3).double().mydev(), data(2, 2).mydev()
    assert torch.autograd.gradcheck(cell, x)
    assert torch.autograd.gradgradcheck(cell, x)


def test_attention_takes_the_flash_kernel():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    with launches() as names:
        assert_same_as_cpu(attend, *(data(2, 2, 7, 8) for _ in "qkv"))
    assert "aten::_scaled_dot_product_flash_attention_for_cpu" in names


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_transformer_encoder_infers_with_a_padding_mask(mode):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval()
    x, mask = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[2], [4]])
    moved = copy.deepcopy(encoder).mydev()
    with mode():
        expected = encoder(x, src_key_padding_mask=mask)
        assert_matches(moved(x.mydev(), src_key_padding_mask=mask.mydev()), expected)


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW", "Adagrad"])
@pytest.mark.parametrize(
    "options", [{}, {"foreach": True}, {"foreach": False}, {"fused": True}], ids=str
)
def test_optimizer_matches_cpu(kind, options):
    def train(*parameters):
        optimizer = getattr(torch.optim, kind)(parameters, lr=0.1, weight_decay=0.01, **options)
        for _ in range(3):
            optimizer.zero_grad()
            sum(p.sin().sum() for p in parameters).backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
        return [p.detach() for p in parameters]

    assert_same_as_cpu(train, *(data(n, 3) for n in range(1, 20)))


def test_dropout_scales_what_it_keeps():
    x = torch.ones(100_000, device="mydev", requires_grad=True)
    y = F.dropout(x, 0.2)
    y.sum().backward()
    assert y.unique().tolist() == [0, 1.25]
    assert (y == 0).float().mean().item() == pytest.approx(0.2, abs=0.01)
    assert torch.equal(x.grad, y)


@pytest.mark.parametrize("dynamic", [False, True])
def test_channels_last_network_compiles(dynamic):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Flatten())

    def forward(x):
        moved = copy.deepcopy(model).to(x)
        return torch.compile(moved, backend="aot_eager", dynamic=dynamic)(x)

    torch.compiler.reset()
    assert_same_as_cpu(forward, data(2, 6, 6, 3).permute(0, 3, 1, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_lstm_cell_rounds_once(dtype):
    gates, state = torch.randn(2, 64, 32).to(dtype), torch.randn(64, 8).to(dtype)
    hy, cy, _ = torch.ops.aten._thnn_fused_lstm_cell(*gates.mydev(), state.mydev())
    into, forget, cell, out = gates.double().sum(0).chunk(4, 1)
    expected = forget.sigmoid() * state + into.sigmoid() * cell.tanh()
    assert_matches([hy, cy], [(out.sigmoid() * expected.tanh()).to(dtype), expected.to(dtype)])
