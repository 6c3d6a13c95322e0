import functools
import math

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support.memory import peak_bytes
from torch_mydev.ops import (
    _distances,
    cdist_logsumexp,
    cdist_softmax,
    cdist_softmax_matmul,
    cdist_softmax_topk,
)


def stock(a, b, p, scale):
    return (scale * torch.cdist(a, b, p, "donot_use_mm_for_euclid_dist")).softmax(-1)


FORMS = {
    "softmax": (lambda a, b, v, **k: cdist_softmax(a, b, **k), lambda s, v: s),
    "matmul": (cdist_softmax_matmul, torch.matmul),
    "topk": (lambda a, b, v, **k: cdist_softmax_topk(a, b, 3, **k)[0], lambda s, v: s.topk(3)[0]),
}


@pytest.fixture(params=FORMS)
def form(request):
    return request.param


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(_distances, "_TILE_ELEMENTS", 50)


def with_gradients(function, tensors):
    leaves = [t.detach().requires_grad_() for t in tensors]
    result = function(*leaves)
    grad = (torch.arange(result.numel()) % 7 - 3).view(result.shape).to(result)
    return result, *torch.autograd.grad(result, leaves, grad, materialize_grads=True)


def check(form, device, *tensors, p=2.0, scale=-1.0, **tolerances):
    ours, finish = FORMS[form]
    actual = with_gradients(lambda *t: ours(*t, p=p, scale=scale), [t.to(device) for t in tensors])
    expected = with_gradients(
        lambda a, b, v: finish(stock(a, b, p, scale), v), [t.double() for t in tensors]
    )
    assert_close(actual, tuple(t.to(device, tensors[0].dtype) for t in expected), **tolerances)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("p", [0, 0.5, 1, 1.5, 2, 3, math.inf])
@pytest.mark.parametrize("batches", [((), (), ()), ((2, 1), (3,), ()), ((5,), (5,), (1,))], ids=str)
def test_matches_stock(form, device, p, batches):
    shapes = [(70 if not batches[0] else 2, 4), (6, 4), (6, 5)]
    tensors = [
        torch.randn(*b, *s, dtype=torch.float64) for b, s in zip(batches, shapes, strict=True)
    ]
    check(form, device, *tensors, p=p, scale=0.7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_narrow_dtypes(form, device, dtype):
    check(form, device, *(torch.randn(40, 16).to(dtype) for _ in "abv"))


@pytest.mark.parametrize("p", [1.5, 2])
def test_gradcheck(form, device, p):
    tensors = [
        torch.randn(2, n, 3, dtype=torch.float64, device=device, requires_grad=True)
        for n in (3, 4, 4)
    ]
    assert torch.autograd.gradcheck(lambda *t: FORMS[form][0](*t, p=p, scale=-2), tensors)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", ["softmax", "matmul"])
def test_coincident_points(form, device, dtype):
    a = torch.randn(80, 8, dtype=dtype)
    check(form, device, a, a[50:].clone(), a[:30].clone())
    check(form, device, *[torch.zeros(4, 8, dtype=dtype)] * 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("centres", [[1e4], [1e4, -1e4]])
def test_close_points_far_from_the_origin(form, device, dtype, centres):
    centre = torch.tensor(centres).repeat(20 // len(centres))[:, None]
    a, b = ((torch.randn(20, 16, dtype=dtype) * 0.3 + centre) for _ in "ab")
    check(form, device, a, b, torch.randn(20, 3, dtype=dtype))


def test_topk_indices(device):
    a, b = torch.randn(2, 9, 3, device=device), torch.randn(7, 3, device=device)
    assert torch.equal(cdist_softmax_topk(a, b, 4)[1], stock(a, b, 2, 1).topk(4)[1])


@pytest.mark.parametrize("shapes", [((0, 3), (4, 3)), ((2, 3), (0, 3)), ((2, 0), (4, 0))], ids=str)
@pytest.mark.parametrize("form", ["softmax", "matmul"])
def test_empty(form, device, shapes):
    check(form, device, *map(torch.randn, shapes), torch.randn(shapes[1][0], 2))


def test_autocast_and_checkpoint(form, device):
    tensors = [torch.randn(8, 4, device=device).bfloat16().float() for _ in "abv"]

    def mixed(a, b, v):
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(FORMS[form][0], a, b * 1, v, use_reentrant=False)

    assert_close(with_gradients(mixed, tensors), with_gradients(FORMS[form][0], tensors))
    with torch.autocast(device, torch.bfloat16):
        assert_close(FORMS[form][0](tensors[0].bfloat16(), *tensors[1:]), FORMS[form][0](*tensors))


def test_no_matrix_but_the_result_is_held(form):
    a, b, v = (torch.randn(6000, 8, device="mydev", requires_grad=True) for _ in "abv")
    matrix = 6000 * 6000 * 4
    peak = peak_bytes(lambda: FORMS[form][0](a, b, v).sum().backward())
    assert peak - (matrix if form == "softmax" else 0) < matrix / 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a": torch.ones(3)}, "a needs 2 or more"),
        ({"b": torch.ones(3, 5)}, "a has 2 features, but b has 5"),
        ({"v": torch.ones(4, 2)}, "v has 4 rows"),
        ({"b": torch.ones(3, 2).long()}, "b must be a floating-point"),
        ({"b": torch.ones(3, 2).double()}, "one dtype"),
        ({"b": torch.ones(3, 2, device="mydev")}, "same device"),
        ({"a": torch.ones(2, 3, 2), "b": torch.ones(3, 3, 2)}, "do not broadcast"),
        ({"p": -1}, "p must be 0 or more"),
        ({"scale": math.nan}, "scale must be finite"),
        ({"scale": "1"}, "scale must be a number or a tensor"),
        ({"scale": torch.ones(3)}, r"scale of shape .3. does not broadcast to \[..., 3, 1\]"),
        ({"mask": torch.ones(2, 3)}, "mask of shape .2, 3. does not broadcast"),
        ({"mask": torch.ones(3, 3).long()}, "mask must be a boolean or floating-point"),
        ({"mask": torch.ones(3, device="mydev")}, "same device"),
        ({"causal": True}, "causal"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        cdist_softmax_matmul(**dict.fromkeys("abv", torch.ones(3, 2)) | change)
    with pytest.raises(ValueError, match="k must be an integer from 0 to 3"):
        cdist_softmax_topk(torch.ones(3, 2), torch.ones(3, 2), 4)


@pytest.mark.parametrize("far", [1e4, 1e5, 1e9, math.inf])
def test_distant_points_do_not_spoil_close_ones(device, far):
    a, b = torch.randn(8, 16, device=device) * 1e-3, torch.randn(16, 16, device=device) * 1e-3
    b[8:] += far
    assert_close(cdist_softmax(a, b, scale=-1e3), stock(a.double(), b.double(), 2, -1e3).float())


@pytest.mark.parametrize("scale", [-1e4, 1e4])
def test_topk_ranks_points_whose_weights_underflow(device, scale):
    a, b = torch.randn(9, 3), torch.randn(50, 3)
    expected = (scale * torch.cdist(a.double(), b.double())).topk(8).indices

    def indices(a):
        return cdist_softmax_topk(a, b.to(device), 8, scale=scale)[1]

    assert torch.equal(indices(a.to(device)).cpu(), expected)
    assert torch.equal(
        torch.func.vjp(lambda a: (a, indices(a)), a.to(device), has_aux=True)[2].cpu(), expected
    )


@pytest.mark.parametrize("p", [1, 1.5, 2, math.inf])
def test_higher_derivatives_where_points_coincide(form, device, p):
    def function(a, v):
        return FORMS[form][0](a, a, v, p=p, scale=-2)

    tensors = [torch.randn(4, 2, dtype=torch.float64).to(device).requires_grad_() for _ in "av"]
    modes = {"fast_mode": True, "check_undefined_grad": False}
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True, **modes)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True, **modes)
    loss = function(*tensors).square().sum()
    gradient = functools.partial(torch.autograd.grad, loss, tensors[0], retain_graph=True)
    assert_close(gradient(create_graph=True), gradient())


def test_vmap_over_no_samples(device):
    a, b = torch.ones(0, 4, 3, device=device), torch.ones(5, 3, device=device)
    assert torch.vmap(cdist_softmax, (0, None))(a, b).shape == (0, 4, 5)


ALL_FORMS = {name: ours for name, (ours, _) in FORMS.items()}
ALL_FORMS["logsumexp"] = lambda a, b, v, **k: cdist_logsumexp(a, b, **k)


def by_formula(name, a, b, v, scale, mask, is_causal=False, exclude_self=False, squared=False):
    scores = scale * torch.cdist(a, b, 2, "donot_use_mm_for_euclid_dist") ** (1 + squared)
    allowed = torch.ones(scores.shape[-2:], dtype=torch.bool, device=a.device)
    allowed = allowed.tril() if is_causal else allowed
    allowed.diagonal().fill_(not exclude_self)
    scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    scores = scores.where(allowed, -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    if name == "logsumexp":
        return (
            scores.masked_fill(is_empty, 0).logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)
        )
    return FORMS[name][1](scores.masked_fill(is_empty, 0).softmax(-1) * ~is_empty, v)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("name", ALL_FORMS)
@pytest.mark.parametrize(
    ("bank", "scale", "mask", "flags"),
    [
        ((), (), (6,), "squared"),
        ((3,), (3, 1, 1), (2, 1, 5, 6), "is_causal"),
        ((2, 1), (5, 1), (5, 1), "exclude_self"),
        ((2, 3), (1,), (3, 1, 6), "is_causal exclude_self squared"),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_additive", [False, True])
def test_masks_scales_and_shared_banks(device, name, bank, scale, mask, flags, is_additive):
    shapes = (2, 3, 5, 4), (*bank, 6, 4), (*bank, 6, 2), scale, mask
    *tensors, mask = (torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    options = dict.fromkeys(flags.split(), True)

    def ours(a, b, v, scale, mask=mask > -0.5):
        return ALL_FORMS[name](a, b, v, scale=scale, mask=mask, **options)

    def expected(*tensors):
        return by_formula(name, *tensors, *[mask > -0.5] * (not is_additive), **options)

    tensors += [mask] * is_additive
    wanted = with_gradients(expected, tensors)
    assert_close(with_gradients(ours, tensors), wanted)
    result, pull_back = torch.func.vjp(ours, *tensors)  # By the formula.
    grad = (torch.arange(result.numel()) % 7 - 3).view(result.shape).to(result)
    assert_close((result, *pull_back(grad)), wanted)


def test_a_squared_distance_curves_where_points_coincide(device):
    a = torch.randn(4, 2, dtype=torch.float64).to(device).requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda x: cdist_logsumexp(x, a.detach() * 1, scale=-1, squared=True),
        a.detach().clone().requires_grad_(),
    )


@pytest.mark.parametrize("p", [1, 2])
@pytest.mark.parametrize(
    ("queries", "bank"),
    [
        ((32, 8, 64), (5000, 64)),
        ((4, 256), (3000, 256)),
        ((3000, 64), (16, 64)),
        ((300, 2), (300, 2)),
        ((8, 4, 50, 16), (4, 200, 16)),
    ],
    ids=str,
)
def test_never_more_memory_than_stock(form, p, queries, bank):
    shapes = queries, bank, (*bank[:-1], 8)
    tensors = [torch.randn(shape, device="mydev", requires_grad=True) for shape in shapes]

    def peak(function):
        return peak_bytes(
            lambda: torch.autograd.grad(
                function(*tensors).square().sum(), tensors, allow_unused=True
            )
        )

    ours, finish = FORMS[form]
    theirs = peak(lambda a, b, v: finish((-torch.cdist(a, b, p)).softmax(-1), v))
    assert peak(functools.partial(ours, p=p, scale=-1)) <= theirs
