"""The fused kernels, against the CPU in float64."""

import pytest
import torch
import torch.nn.functional as F

from support import FLOATS, assert_matches, assert_same_as_cpu, launches, to_device


def check(input, shape, weight, eps=1e-5, **tolerances):
    grad = torch.randn(input.shape).to(input.dtype)

    def evaluate(convert):
        x = convert(input).requires_grad_()
        w = None if weight is None else convert(weight).requires_grad_()
        output = F.rms_norm(x, shape, w, eps)
        return output, *torch.autograd.grad(output, [x] if w is None else [x, w], convert(grad))

    with launches() as names:
        actual = evaluate(to_device)
    assert [name for name in names if "rms" in name] == ["rms_norm_forward", "rms_norm_backward"]
    expected = evaluate(lambda t: t.detach().double())
    assert_matches(actual, tuple(t.to(input.dtype) for t in expected), **tolerances)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("has_weight", [False, True])
@pytest.mark.parametrize(
    ("rows", "shape"), [((), (9,)), ((37,), (3,)), ((2, 3), (131,)), ((4,), (5, 16))], ids=str
)
def test_matches_the_formula(rows, shape, has_weight, dtype):
    weight = torch.randn(shape).to(dtype) if has_weight else None
    check(torch.randn(*rows, *shape).to(dtype), shape, weight)


@pytest.mark.parametrize("shape", [(3001, 257), (50_000, 5), (2, 100_000)], ids=str)
def test_sizes_that_take_threads(shape):
    check(torch.randn(shape, dtype=torch.float64), shape[1:], torch.randn(shape[1]).double())


def test_any_strides():
    check(torch.randn(50, 21).t(), (50,), torch.randn(100)[::2])
    check(torch.randn(4, 5, 6).permute(2, 0, 1), (4, 5), torch.randn(5, 4).t())


@pytest.mark.parametrize("dtype", FLOATS)
def test_default_eps_is_the_cpus(dtype):
    tiny = torch.full((2, 4), 1e-8 if dtype == torch.float64 else 3e-4, dtype=dtype)
    assert_same_as_cpu(lambda x: F.rms_norm(x, (4,)), tiny)


def test_frozen_input_still_gives_the_weight_its_gradient():
    assert_same_as_cpu(torch.nn.RMSNorm(40), torch.randn(3, 40))


@pytest.mark.parametrize("input", [torch.randn(0, 4), torch.randn(2, 4, dtype=torch.complex64)])
def test_what_the_kernel_lacks_is_decomposed(input):
    assert_same_as_cpu(lambda x: F.rms_norm(x, (4,)), input.requires_grad_())


def test_wrong_shape_raises():
    with pytest.raises(RuntimeError, match="normalized_shape"):
        F.rms_norm(torch.ones(2, 4, device="mydev"), (3,))


def test_channels_last_is_kept():
    x = torch.randn(2, 4, 6, 6).to(memory_format=torch.channels_last)
    assert_same_as_cpu(lambda x: F.rms_norm(x, (6,)), x, check_stride=True)
