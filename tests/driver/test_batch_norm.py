import pytest
import torch
import torch.nn.functional as F
from torch import nn

from support import SUMMED_IN_FLOAT32, assert_near_float64, assert_same_as_cpu, launches

SHAPES = [(70, 19, 16), (3, 4, 701), (7, 21, 5, 5), (2, 3, 10, 21), (2, 9, 3, 4, 5)]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "gaps": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


def layer_for(shape, **options):
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(len(shape), nn.BatchNorm1d)
    layer = kind(shape[1], **options)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    return layer


@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
@pytest.mark.parametrize("shape", SHAPES)
def test_values_gradients_and_running_statistics(shape, dtype):
    x = (torch.randn(shape).to(dtype) + 1).requires_grad_()
    with launches() as names:
        assert_near_float64(layer_for(shape), x, ulps=16)
    assert "batch_norm_forward" in names


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{"affine": False}, {"track_running_stats": False}])
def test_missing_operands_and_the_cpus_strides(options, layout):
    x = LAYOUTS[layout](torch.randn(4, 3, 5, 4)).requires_grad_()
    assert_same_as_cpu(layer_for(x.shape, **options), x, check_stride=True)


def test_a_large_mean_costs_the_variance_nothing():
    x = torch.randn(4, 2, 3000) + 1000
    variance = torch.ones(2).mydev()
    F.batch_norm(x.mydev(), torch.zeros(2).mydev(), variance, training=True, momentum=1)
    torch.testing.assert_close(variance.cpu(), x.double().var((0, 2)).float())


@pytest.mark.parametrize("value", [123.4, 98765.4])
def test_a_constant_channel_becomes_zeros(value):
    x = torch.full((8, 1, 32, 32), value, device="mydev")
    assert not F.batch_norm(x, None, None, training=True).any()
