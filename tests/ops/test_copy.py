import itertools
import random

import pytest
import torch

from support import assert_matches, has_mapping, to_device

ROUTES = [("cpu", "mydev"), ("mydev", "cpu"), ("mydev", "mydev"), ("mydev:0", "mydev:1")]
DTYPES = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16]
DTYPES += [torch.float32, torch.float64, torch.complex64, torch.complex128, torch.float8_e4m3fn]


def random_view(rng, shape, dtype, may_negate):
    """Permuted, with gaps and an offset, and with lazy bits where the dtype has them."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    starts = [rng.choice([0, 0, 1]) for _ in shape]
    base = torch.rand([starts[d] + shape[d] * steps[d] for d in order], dtype=torch.complex64) * 9
    base = base.to(dtype) if dtype.is_complex else base.real.to(dtype, copy=True)
    view = base.permute([order.index(d) for d in range(len(shape))])
    view = view[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    if dtype.is_complex and rng.random() < 0.5:
        view = view.conj()
    if may_negate and rng.random() < 0.5:
        view = view._neg_view()
    return view


def stored(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().cpu()).tolist()


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(("source", "target"), ROUTES)
@pytest.mark.parametrize("non_blocking", [False, True])
def test_any_copy_changes_the_same_elements_as_on_the_cpu(source, target, non_blocking):
    rng = random.Random(0)
    for _ in range(600):
        shape = [rng.choice([0, 1, 2, 3, 3, 5, 5]) for _ in range(rng.randrange(4))]
        broadcast = [rng.choice([1, n, n, n]) for n in shape][rng.choice([0, 0, 0, 1]) :]
        dtypes = rng.choices(DTYPES, k=2) if rng.random() < 0.5 else [rng.choice(DTYPES)] * 2
        may_negate = not {torch.bool, torch.uint8, torch.float8_e4m3fn} & set(dtypes)
        src = random_view(rng, broadcast, dtypes[0], may_negate)
        dst = random_view(rng, shape, dtypes[1], may_negate)
        actual = to_device(dst, target).copy_(to_device(src, source), non_blocking=non_blocking)
        torch.mydev.synchronize()
        # In one step, the CPU loses the negative bit between float16 and float32.
        assert stored(actual) == stored(dst.copy_(src.resolve_neg().to(dst.dtype)))


def test_offsets_past_32_bits():
    # Pages that are never touched take no memory.
    far, values = 2**32 + 64, torch.arange(1, 9, dtype=torch.uint8)
    for device, other in itertools.permutations(["cpu", "mydev:0", "mydev:1"], 2):
        big = torch.empty(far + 64, dtype=torch.uint8, device=device)
        big[64:128] = 0
        big[far : far + 8] = values.to(other)
        big[far + 8 : far + 24 : 2] = values.to(other)
        big[far + 32 : far + 40] = big[far : far + 8]
        for view in (big[far : far + 8], big[far + 8 : far + 24 : 2], big[far + 32 : far + 40]):
            assert view.to(other).tolist() == values.tolist()
        assert (big[far : far + 8] + 1).tolist() == (values + 1).tolist()
        assert big[far + 2].item() == 3
        assert not big[64:128].any()
        if has_mapping():
            assert big[64 :: 2**32].to(other).tolist() == [0, 1]
    del big, view
    torch.accelerator.empty_cache()


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_large_copy(source, target):
    values = torch.randn(3_000_001)
    assert torch.equal(values.to(source).to(target, copy=True).cpu(), values)


@pytest.mark.parametrize(("source", "target"), ROUTES)
def test_bad_copies_raise(source, target):
    with pytest.raises(RuntimeError, match="single memory location"):
        torch.zeros(1, device=target).expand(3).copy_(torch.ones(3, device=source))
    with pytest.raises(RuntimeError, match="must match"):
        torch.zeros(3, device=target).copy_(torch.ones(2, device=source))


def test_partial_overlap_raises():
    x = torch.arange(5.0, device="mydev")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].copy_(x[:-1])


def test_memory_format_is_kept():
    x = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert_matches(x.to("mydev").to("mydev:1"), x, check_stride=True)


def test_item_honours_lazy_bits():
    z = torch.tensor([0, 1 + 2j], device="mydev")[1]
    assert (z.conj().item(), z.conj().imag.item()) == (1 - 2j, -2)


def test_gradient_flows_back_over_every_route():
    x = torch.ones(3, requires_grad=True)
    (x.to("mydev:0") * 2).to("mydev:1").square().cpu().sum().backward()
    assert x.grad.tolist() == [8, 8, 8]
