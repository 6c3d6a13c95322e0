"""Small integers sum exactly in float32, so every result must be the rounded exact one."""

import random

import pytest
import torch

from support import SUMMED_IN_FLOAT32, assert_matches, launches, to_device

aten = torch.ops.aten
KERNELS = ["convolution", "convolution_input_gradient", "convolution_weight_gradient"]
LAYOUTS = [
    lambda x: x,
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda x: x.repeat_interleave(2, -1)[..., ::2],
    lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
]


def integers(*shape):
    return torch.randint(-3, 4, shape).double()


def check(x, weight, options, dtype, layouts=LAYOUTS[:1] * 3):
    """`options` are stride, padding, dilation, transposed, output_padding and groups."""
    bias = integers(weight.shape[1] * options[5] if options[3] else len(weight))
    output = aten.convolution(x, weight, bias, *options)
    grad = integers(*output.shape)
    expected = [output, *aten.convolution_backward(grad, x, weight, [0], *options, [True] * 3)]

    pairs = zip(layouts, (x, weight, grad), strict=True)
    x, weight, grad, bias = *(to_device(f(t.to(dtype))) for f, t in pairs), bias.to("mydev", dtype)
    with launches() as names:
        found = [aten.convolution(x, weight, bias, *options)]
        found += aten.convolution_backward(grad, x, weight, [0], *options, [True] * 3)
    assert_matches(found, [t.to(dtype) for t in expected], rtol=0, atol=0)
    return sorted(name for name in names if "convolution" in name)


@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
@pytest.mark.parametrize("sides", [1, 2, 3])
def test_random_shapes_options_and_layouts(sides, dtype):
    draw = random.Random(f"{sides} {dtype}")
    for _ in range(60):
        taps, stride, dilation = ([draw.randint(1, 3) for _ in range(sides)] for _ in range(3))
        padding = [draw.randint(0, 3) for _ in range(sides)]
        transposed, groups = draw.random() < 0.3, draw.choice([1, 1, 2, 11, 19])
        extra = [draw.randrange(step) if transposed else 0 for step in stride]
        spans = [(t - 1) * d + 1 - 2 * p for t, d, p in zip(taps, dilation, padding, strict=True)]
        least = [max(1, 2 - span if transposed else span) for span in spans]
        size = [n + draw.choice([0, 1, 3, (40, 17, 4)[sides - 1]]) for n in least]
        ins, outs = (1, 1) if groups > 2 else (draw.choice([1, 3, 8, 21]) for _ in "io")
        x = integers(draw.choice([1, 3]), ins * groups, *size)
        weight = integers(*((ins * groups, outs) if transposed else (outs * groups, ins)), *taps)
        options = stride, padding, dilation, transposed, extra, groups
        assert check(x, weight, options, dtype, draw.choices(LAYOUTS, k=3)) == KERNELS


@pytest.mark.parametrize(
    ("shape", "weight", "stride", "padding", "groups"),
    [
        ((3, 35, 19, 19), (70, 35, 3, 3), 1, 1, 1),
        ((2, 3, 50, 50), (20, 3, 7, 7), 2, 3, 1),
        ((2, 3, 32, 32), (50, 3, 16, 16), 16, 0, 1),
        ((9, 300, 1, 1), (90, 300, 3, 3), 1, 1, 1),
        ((2, 20, 30, 30), (20, 1, 17, 17), 1, 8, 20),
    ],
)
def test_several_blocks(shape, weight, stride, padding, groups):
    options = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], groups
    x, weight = integers(*shape), integers(*weight)
    for layout in LAYOUTS[:2]:
        assert check(x, weight, options, torch.float32, [layout] * 3) == KERNELS


@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
@pytest.mark.parametrize(
    ("shape", "outputs", "padding"),
    [
        ((1, 16, 9, 71), 17, [1, 1]),
        ((70, 19, 4, 4), 16, [0, 0]),
        ((2, 270, 11, 8), 70, [4, 1]),
        ((1, 20, 150, 2), 133, [1, 2]),
    ],
)
def test_winograds_tiles(shape, outputs, padding, dtype):
    x, weight = integers(*shape), integers(outputs, shape[1], 3, 3)
    for layout in LAYOUTS[:3]:
        check(x, weight, ([1, 1], padding, [1, 1], False, [0, 0], 1), dtype, [layout] * 3)
    check(x, weight.transpose(0, 1), ([1, 1], [0, 0], [1, 1], True, [0, 0], 1), dtype)


def test_winograd_rounds_about_as_the_cpu_does_and_keeps_infinities():
    def outcome(x, weight):
        output = torch.conv2d(x, weight, padding=1)
        options = None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
        return output, *aten.convolution_backward(x, x, weight, *options)[:2]

    x, weight = torch.randn(4, 64, 20, 20), torch.randn(64, 64, 3, 3)
    sides = (
        outcome(x.mydev(), weight.mydev()),
        outcome(x, weight),
        outcome(x.double(), weight.double()),
    )
    for found, stock, exact in zip(*sides, strict=True):
        assert (found.cpu() - exact).norm() < 2 * (stock - exact).norm()
    x[1, 2, 9, 9] = torch.inf
    assert_matches(outcome(x.mydev(), weight.mydev()), outcome(x, weight), rtol=0, atol=1e-2)


def test_nothing_leaks_through_a_masked_tap():
    weight = torch.randn(16, 16, 3, 3) * (torch.arange(9) < 4).view(3, 3)
    x = torch.randn(2, 16, 20, 20, device="mydev", requires_grad=True)
    torch.conv2d(x, weight.mydev(), padding=1)[..., 8, 8].sum().backward()
    assert x.grad.flatten(2)[..., : 8 * 20 + 8].any()
    assert not x.grad.flatten(2)[..., 8 * 20 + 8 :].any()


@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
def test_a_long_filter_with_padding_takes_the_bridge(dtype):
    names = check(integers(2, 4, 90), integers(5, 4, 41), ([1], [20], [1], False, [0], 1), dtype)
    assert names == ["aten::convolution", "aten::convolution_backward"]


@pytest.mark.parametrize("groups", [1, 4])
def test_a_nan_spreads_no_further_than_its_windows(groups):
    x, weight = torch.randn(2, 4, 9, 9), torch.randn(4, 4 // groups, 3, 3)
    x[0, -1, -1, -1] = x[1, 0, 4, 0] = torch.nan
    results = (torch.conv2d(x.to(d), weight.to(d), None, 1, 1, 1, groups) for d in ("mydev", "cpu"))
    assert_matches(*results)


@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
@pytest.mark.parametrize("sides", [1, 2, 3])
def test_results_have_the_strides_that_fake_tensors_predict(sides, dtype):
    options = [1] * sides, [0] * sides, [1] * sides, False, [0] * sides, 1

    def strides(x, weight):
        output = aten.convolution(x, weight, None, *options)
        grads = aten.convolution_backward(output, x, weight, None, *options, [True, True, False])
        return [t.stride() for t in (output, *grads[:2])]

    for first, second in ((0, 0), (0, 1), (1, 0), (1, 1)):
        x = to_device(LAYOUTS[first](torch.randn(2, 3, *[5] * sides, dtype=dtype)))
        weight = to_device(LAYOUTS[second](torch.randn(4, 3, *[2] * sides, dtype=dtype)))
        found = strides(x, weight)
        with torch._subclasses.FakeTensorMode() as mode:
            assert found == strides(mode.from_tensor(x), mode.from_tensor(weight))


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        ((4, 2, 3, 3), {}, "expected input"),
        ((4, 3, 9, 9), {}, "Kernel size can't be greater"),
        ((4, 3, 3, 3), {"stride": 0}, "non-positive stride"),
        ((4, 3, 3, 3), {"padding": -1}, "negative padding"),
        ((4, 1, 3, 3), {"groups": 3}, "divisible"),
    ],
)
def test_a_wrong_call_gets_torchs_error(weight, options, message):
    with pytest.raises(RuntimeError, match=message):
        torch.conv2d(torch.ones(1, 3, 5, 5).mydev(), torch.ones(weight).mydev(), **options)


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((1, 1, 1, 1026, 3), (1, 1, 1, 2, 3), ([1], [0], [1], False, [0], 1)),
        ((2, 1, 5, 7, 7), (1, 1, 1, 3, 7), ([2], [0], [1], False, [0], 1)),
        ((1, 1, 1, 1), (1, 1, 5, 4), ([2], [2], [1], True, [1], 1)),
    ],
)
def test_bfloat16_shapes_for_which_onednn_goes_out_of_bounds(shape, weight, options):
    def gradients(device, dtype):
        given = [
            torch.ones(s, dtype=dtype, device=device).requires_grad_() for s in (shape, weight)
        ]
        y = torch.convolution(*given, None, *options)
        weights = torch.full([2 * y.numel()], 0.5, dtype=dtype, device=device)[: y.numel()]
        return [
            t.bfloat16().cpu() for t in (y, *torch.autograd.grad(y, given, weights.view(y.shape)))
        ]

    torch.testing.assert_close(gradients("mydev", torch.bfloat16), gradients("cpu", torch.float32))
