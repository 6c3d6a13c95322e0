"""A lossy policy rounds what is saved, and does no more harm than that."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from torch_mydev import ops
from torch_mydev.autograd import Cast, Offload, Quantize, Sparsify, save_policy

CASTS = [Cast(d) for d in (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)]
LOSSY = [CASTS[0], Quantize(), Sparsify(1.5)]
FILLS = [-math.inf, torch.finfo().min, -1e9, -1e4]


class Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, anchor, tensor):
        ctx.save_for_backward(tensor)
        return anchor.clone()


def unpacked(policy, tensor):
    """The tensor as backward gets it, and the share of its bytes that was held."""
    with save_policy(default=policy) as report:
        result = Keep.apply(torch.ones((), requires_grad=True), tensor)
    share = sum(row.bytes_after / row.bytes_before for row in report.values())
    return result.grad_fn.saved_tensors[0], share


def gradient(function, x, policy=None):
    x = x.detach().requires_grad_()
    with save_policy(default=policy):
        result = function(x * 1)
    return torch.autograd.grad(result, x, torch.arange(result.numel()).cos().to(x).view_as(result))[
        0
    ]


def error(function, x, policy):
    exact = gradient(function, x.cpu().double())
    return (gradient(function, x, policy).cpu() - exact).norm() / exact.norm()


@pytest.mark.parametrize("policy", [*CASTS[1:], Quantize(8), Quantize(2)], ids=str)
@pytest.mark.parametrize(
    "specials",
    [[fill] for fill in FILLS] + [[math.nan, math.inf, -math.inf, torch.finfo().max]],
    ids=str,
)
def test_infinities_and_fill_values_come_back_and_spoil_no_others(device, policy, specials):
    x = torch.randn(3001, device=device)
    places = torch.arange(0, 2000, 25, device=device)
    x[places] = 0
    expected, _ = unpacked(policy, x.clone())
    x[places] = expected[places] = torch.tensor(specials * (80 // len(specials)), device=device)
    seen, share = unpacked(policy, x)
    assert_close(seen, expected, rtol=0, atol=0, equal_nan=True)
    assert share < 0.6


@pytest.mark.parametrize("policy", CASTS, ids=str)
@pytest.mark.parametrize("size", [1e-36, 1e-9, 1, 1e3, 1e6, 1e30])
def test_cast_keeps_its_precision_at_any_magnitude(device, policy, size):
    x = ((torch.rand(1000) + 0.1) * torch.randn(1000).sign() * size).to(device)
    seen, share = unpacked(policy, x)
    assert_close(seen, x, rtol=torch.finfo(policy.dtype).eps / 2, atol=0)
    assert share == policy.dtype.itemsize / 4


@pytest.mark.parametrize("policy", [*CASTS, Cast(torch.float32), Quantize(2)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_no_number_becomes_infinite_or_zero(device, policy, dtype):
    limits = torch.finfo(dtype)
    for values in (
        [limits.max, limits.min, 1],
        [limits.max / 4, 1, 0],
        [limits.tiny, -1, math.inf],
    ):
        x = torch.tensor(values + [1] * 300, dtype=dtype, device=device)
        seen, _ = unpacked(policy, x)
        assert torch.equal(seen.isinf(), x.isinf())
        assert torch.equal(seen.sign(), x.sign())


@pytest.mark.parametrize("policy", [CASTS[1], Quantize()], ids=str)
@pytest.mark.parametrize("fill", FILLS)
@pytest.mark.parametrize("name", ["attention", "log_softmax"])
def test_gradients_under_a_mask(device, policy, fill, name):
    def masked(x):
        mask = torch.full((32, 32), fill).triu(1).to(x)
        if name == "attention":
            return F.scaled_dot_product_attention(x, x.sin(), x.cos(), mask)
        return (x + mask).log_softmax(-1)[..., 0]

    assert error(masked, torch.randn(2, 2, 32, 32, device=device), policy) < 0.05


def rows(x):
    return torch.arange(len(x), device=x.device) % 4


DELICATE = {
    "max": torch.max,
    "median": torch.median,
    "amin": lambda x: x.amin(1),
    "maximum": lambda x: x.maximum(x.detach() + 1e-3 * x.detach().flip(0)),
    "scatter_reduce": lambda x: x[:4].scatter_reduce(0, rows(x)[:, None].expand_as(x), x, "amax"),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, math.inf, 1),
    "least magnitude": lambda x: x.norm(-math.inf),
    "norm of norms": lambda x: x.norm(math.inf, 1).norm(math.inf),
    "dist": lambda x: x.dist(x.flip(0) / 2, math.inf),
    "cdist": lambda x: torch.cdist(x[:32], x[32:], math.inf),
    "pdist": lambda x: F.pdist(x, math.inf),
    "pairwise_distance": lambda x: F.pairwise_distance(x, x.flip(1) / 2, math.inf),
    "renorm": lambda x: x.renorm(math.inf, 0, 1),
    "foreach_norm": lambda x: torch._foreach_norm([x], math.inf)[0],
    "logsumexp": lambda x: (x - 100).logsumexp(1),
    "acos": lambda x: (x / 1e5 + 0.999).acos(),
    "log1p": lambda x: (x / 1e5 - 0.999).log1p(),
    "binary_cross_entropy": lambda x: F.binary_cross_entropy(x / 1e5 + 0.999, torch.zeros_like(x)),
    "cdist_softmax": lambda x: ops.cdist_softmax(x[:32] + 100, x[32:] + 100),
    "linear_cross_entropy": lambda x: ops.linear_cross_entropy(x, x * 3, rows(x), reduction="none"),
}


@pytest.mark.parametrize("policy", LOSSY, ids=str)
@pytest.mark.parametrize("name", DELICATE)
def test_ops_that_would_magnify_the_error_are_spared(device, policy, name):
    x = torch.randn(64, 16, device=device)
    assert_close(gradient(DELICATE[name], x, policy), gradient(DELICATE[name], x))


@pytest.mark.parametrize(
    "function",
    [torch.log, torch.sqrt, lambda x: x**0.5, lambda x: x.flip(0) / x, lambda x: x.norm(dim=1)],
    ids=["log", "sqrt", "pow", "div", "norm"],
)
def test_sparsify_drops_nothing_that_backward_divides_by(device, function):
    x = torch.rand(64, 16, device=device) / 100 + 1e-3
    assert_close(gradient(function, x, Sparsify(0.5)), gradient(function, x))


@pytest.mark.parametrize("policy", LOSSY[1:], ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.binary_cross_entropy(x.sigmoid(), torch.zeros_like(x)),
        lambda x: x.softmax(1).log(),
    ],
    ids=["sigmoid", "softmax"],
)
def test_slopes_that_cancel_still_do(device, policy, function):
    x = 3 * torch.randn(64, 16, device=device)
    assert_close(gradient(function, x, policy), gradient(function, x))


def test_a_compiled_loss_does_not_round_its_logits():
    def loss(x):
        return F.cross_entropy(x, rows(x))

    torch.compiler.reset()
    compiled, x = torch.compile(loss, backend="aot_eager_decomp_partition"), torch.randn(64, 16)
    assert error(compiled, x - 100, CASTS[0]) < 0.01


def test_a_finite_norm_is_packed_after_one_that_raised():
    x = torch.randn(2048, requires_grad=True) * 1
    with save_policy(default=CASTS[0]) as report:
        with pytest.raises(IndexError):
            torch.linalg.vector_norm(x, math.inf, 3)
        y = torch.linalg.vector_norm(x)
    assert report["linalg_vector_norm"].bytes_after == 4096
    assert_close(torch.autograd.grad(y, x)[0], x.bfloat16().float() / y)


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
def test_a_compiled_graph_is_spared_only_where_it_compares(backend):
    def function(x):
        return x.amax(1).sum() + x.norm(math.inf) + (x[:32] @ x.detach().T).sin().sum() / 1e3

    torch.compiler.reset()
    compiled, x = torch.compile(function, backend=backend), torch.randn(64, 16, requires_grad=True)
    with save_policy(default=Quantize()) as report:
        y = compiled(x)
    (row,) = report.values()
    assert row.bytes_after < 0.75 * row.bytes_before
    assert_close(torch.autograd.grad(y, x)[0], gradient(function, x), rtol=0, atol=0.01)


def test_the_hooks_are_not_compiled_with_the_code_around_them():
    @functools.partial(torch.compiler.disable, recursive=False)
    def uncompiled(x):
        return x.sin()

    graphs, x = [], torch.randn(512)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: uncompiled(x), backend=lambda g, _: graphs.append(g) or g)
    assert_close(gradient(compiled, x, Quantize()), gradient(torch.sin, x, Quantize()))
    assert not graphs


@pytest.mark.parametrize("policy", [*LOSSY, CASTS[1], Offload()], ids=str)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(1, 2, 0),
        lambda x: x[:, 1:, ::2].mT,
        lambda x: x[2:3],
        lambda x: x.unfold(2, 4, 1),
        lambda x: x[:1].expand(3, -1, -1),
    ],
    ids=["permuted", "gaps", "size one", "unfolded", "broadcast"],
)
def test_strides_survive(device, policy, view):
    x = view((torch.rand(4, 40, 40, device=device) < 0.1) * 2.0)
    seen, _ = unpacked(policy, x)
    assert seen.stride() == x.stride()
    assert_close(seen, x)


@pytest.mark.parametrize("policy", [*LOSSY, CASTS[1]], ids=str)
def test_a_graph_can_be_captured(policy):
    x, graph = torch.zeros(512, device="mydev"), torch.mydev.Graph()
    with torch.mydev.graph(graph), save_policy(default=policy):
        leaf = x.detach().requires_grad_()
        (grad,) = torch.autograd.grad((leaf * 1).sin().sum(), leaf)
    x.fill_(2)
    graph.replay()
    assert_close(grad, x.cos())


def padded_attention(x):
    allowed = torch.ones(64, 64, dtype=torch.bool).tril() & (torch.arange(64) >= 8)
    return F.scaled_dot_product_attention(
        *x.view(3, 1, 2, 64, -1), attn_mask=(~allowed).to(x) * -1e4
    )


MAGNIFIERS = {
    "padded attention": padded_attention,
    "sharp attention": lambda x: F.scaled_dot_product_attention(*(2 * x).view(3, 1, 2, 64, -1)),
    "clamped log": lambda x: (4 * x).softmax(-1).clamp(1e-7).log(),
    "entropy": lambda x: torch.distributions.Categorical(probs=(4 * x).softmax(-1)).entropy(),
    "saturated gelu": lambda x: (lambda x: x * (x + x**3).tanh())(x.where(x < 2, 30 * x)),
    "saturated sigmoid": lambda x: (x + 9).sigmoid(),
    "logits far from 0": lambda x: F.cross_entropy(8 * x - 100, rows(x)),
    "rows of all sizes": lambda x: F.layer_norm(
        x.repeat(4, 4) * 2.0 ** (rows(x).repeat(4)[:, None] * 5), (256,)
    ),
    "keys with an offset": lambda x: (x[None, :32] @ (x[None, 32:] + 100).mT / 8).softmax(-1),
    "powers": lambda x: (x.abs() + 1e-3).pow(-1).log1p() + (x.abs() + 1e-3) ** 0.1 + x**2,
    "fused keys with an offset": lambda x: F.scaled_dot_product_attention(
        x[None, None, :32], x.detach()[None, None, 32:64] + 100, x[None, None, 64:] * 1
    ),
    "rsqrt": lambda x: (x.abs() + 1e-3).rsqrt(),
    "division": lambda x: 1 / (x.abs() + 1e-3) + x / (x.abs() + 1e-3),
}


@pytest.mark.parametrize("policy", [Cast(torch.bfloat16), Quantize()], ids=str)
@pytest.mark.parametrize("name", MAGNIFIERS)
def test_backward_does_not_magnify_the_rounding(device, policy, name):
    assert error(MAGNIFIERS[name], torch.randn(96, 64, device=device), policy) < 0.05


@pytest.mark.parametrize("policy", [*LOSSY, Offload()], ids=str)
def test_noise_that_is_saved_before_it_is_drawn(device, policy):
    x, gradients = torch.randn(64, 64, device=device), []
    for chosen in (None, policy):
        torch.manual_seed(0)
        gradients.append(gradient(torch.nn.RReLU(), x, chosen))
    assert_close(*gradients)


def test_fused_attention_packs_its_values_and_result_alone(device):
    q, k, v = (torch.randn(2, 2, 64, 16, device=device, requires_grad=True) * 3 for _ in "qkv")
    with save_policy(default=Quantize()):
        out = F.scaled_dot_product_attention(q, k, v)
    saved = [getattr(out.grad_fn, f"_saved_{name}") for name in ("query", "key", "value")]
    assert_close(saved, [q, k, v.bfloat16().float()], rtol=0, atol=0)


def test_a_power_that_does_not_divide_is_quantized(device):
    x = torch.rand(2048, device=device, requires_grad=True) + 1
    for exponent, share in ((3, 0.26), (-1, 0.5)):
        with save_policy({"pow": Quantize()}) as report:
            (x**exponent + 1).sin()
        assert report["pow"].bytes_after / report["pow"].bytes_before == pytest.approx(share, 0.01)
