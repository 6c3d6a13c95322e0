"""Each op of the toolkit, and each native op of the device, in each mode of autograd.

The expected value is that of the same mode on plain torch's formula, on the CPU.
"""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_mydev import _C, ops
from torch_mydev.autograd import Sparsify, iterate, save_policy, scan
from torch_mydev.nn import split_grad


def reseed():
    torch.manual_seed(1)


def weights(a, b, p=2):
    """Not with cdist, which has only a first derivative."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (-torch.linalg.vector_norm(a[:, None] - b, p, 2, dtype=wide)).softmax(1)


def unrounded(function):
    return torch.autocast("cpu", enabled=False)(function)


def classes(a):
    return torch.arange(4, device=a.device) % 3


def loss_of(function, **options):
    return lambda a, b: function(a, b, classes(a), linear_bias=b[:, 0], **options)


def plain_loss(a, b, target, linear_bias=None, **options):
    return F.cross_entropy(F.linear(a, b, linear_bias), target, **options)


def convolution(function):
    return lambda a, b: function(a[None], b[:, None, None, :2], b[:, 2], padding=1)


def linear(layer):
    del layer.weight, layer.bias

    def call(a, b):
        layer.weight, layer.bias = b, b[:, 0]
        return layer(a)

    return call


def stepped(run):
    return lambda a, b: run(lambda x: (x @ b.T @ b).sin(), a, 3)


def with_policy(a, b):
    with save_policy(default=Sparsify(0)):
        return (a @ b.T - 1).relu().sin()


def dropout(a, b):
    return F.dropout(a * b[0])


def kept_by_dropout(mode):
    """Under vmap, torch draws the mask with another op."""
    is_mapped = mode in ("vmap", "vmap of grad", "func.hessian")
    draw = torch.vmap(F.dropout, randomness="same") if is_mapped else F.dropout
    reseed()
    return draw(torch.ones(1, 4, 3, dtype=torch.float64, device="mydev"))[0].bool().tolist()


def masked(a, b, kept):
    return a * b[0] * torch.tensor(kept).to(a.dtype) * 2


def written(a, b):
    result = a * b[0]
    result[0].copy_(b[1].sin())
    result[1].fill_(2)
    result[2, 1:].zero_()
    return result


def both(function):
    return function, function


# Each takes `a` of [4, 3] and `b` of [5, 3].
TOOLKIT = {
    "cdist_softmax": (functools.partial(ops.cdist_softmax, scale=-1), weights),
    "cdist_softmax p=3": (
        lambda a, b: ops.cdist_softmax(a, b, 3, -1),
        lambda a, b: weights(a, b, 3),
    ),
    "cdist_softmax_matmul": (
        lambda a, b: ops.cdist_softmax_matmul(a, b, b.sin(), scale=-1),
        unrounded(lambda a, b: weights(a, b) @ b.sin()),
    ),
    "cdist_softmax_topk": (
        lambda a, b: ops.cdist_softmax_topk(a, b, 2, math.inf, -1)[0],
        lambda a, b: weights(a, b, math.inf).topk(2)[0],
    ),
    "cdist_logsumexp": (
        lambda a, b: ops.cdist_logsumexp(
            a, b, scale=-b[0, 0].abs(), mask=b[:, 1], squared=True, is_causal=True
        ),
        unrounded(
            lambda a, b: (
                (b[:, 1] - b[0, 0].abs() * (a[:, None] - b).square().sum(2))
                .masked_fill(a.new_ones(len(a), len(b)).triu(1) > 0, -math.inf)
                .logsumexp(1)
            )
        ),
    ),
    "linear_cross_entropy": (loss_of(ops.linear_cross_entropy), loss_of(plain_loss)),
    "linear_cross_entropy of rows": tuple(
        loss_of(f, reduction="none", label_smoothing=0.1)
        for f in (ops.linear_cross_entropy, plain_loss)
    ),
    "linear_cross_entropy of probabilities": tuple(
        lambda a, b, f=f: f(a, b, (a[:, :1] * b[:, 1]).softmax(1), reduction="sum")
        for f in (ops.linear_cross_entropy, plain_loss)
    ),
    "split_grad_conv2d": (
        convolution(functools.partial(ops.split_grad_conv2d, weight_grad_fn=torch.clone)),
        convolution(F.conv2d),
    ),
    "split_grad": (linear(split_grad(nn.Linear(3, 5), torch.clone)), linear(nn.Linear(3, 5))),
    "iterate": (
        stepped(iterate),
        stepped(lambda step, x, n: functools.reduce(lambda x, _: step(x), range(n), x)),
    ),
    "scan": (
        lambda a, b: scan(lambda x, row: ((x * row).sin(), x.sum(0)), a, b[:2])[1],
        lambda a, b: torch.stack([a.sum(0), (a * b[0]).sin().sum(0)]),
    ),
    "save_policy": (with_policy, lambda a, b: (a @ b.T - 1).relu().sin()),
}
DROPOUT = "native_dropout native_dropout_backward"
NATIVE = {
    "cross_entropy_loss": both(lambda a, b: F.cross_entropy(a * b[0], classes(a))),
    "rms_norm": both(lambda a, b: F.rms_norm(a, (3,), b[0])),
    "max_pool2d_with_indices": both(lambda a, b: F.max_pool2d((a * b[0])[None, None], 2, 1)),
    DROPOUT: (dropout, masked),
    "mm": both(lambda a, b: a.mm(b.T)),
    "bmm": both(lambda a, b: a[None].bmm(b.T[None])),
    "addmm": both(lambda a, b: b[:, 0].addmm(a, b.T, beta=2, alpha=3)),
    "baddbmm": both(lambda a, b: b[:, 0].baddbmm(a[None], b.T[None], beta=2, alpha=3)),
    "addmm_": both(lambda a, b: (a * 1).addmm_(a, b[:3])),
    "baddbmm_": both(lambda a, b: (a[None] * 1).baddbmm_(a[None], b[None, :3])),
    "sum mean": both(lambda a, b: a.sum(0) * b.mean(0)),
    "amax amin": both(lambda a, b: a.amax(0) * b.amin(0)),
    "copy_ fill_ zero_": both(written),
    "addmv addmv_": both(lambda a, b: (a[:, 0].addmv(a, b[0]) + a @ b[1]).to(a.dtype)),
}


def recurrent(layer, gates):
    def fused(a, b):
        weights = [b[:3].repeat(gates, 1), b[2:].repeat(gates, 1)]
        state = [b[None, :2], b[None, 2:4]] if gates == 4 else b[None, :2]
        output = layer(a.view(2, 2, 3), state, weights, False, 1, 0.0, True, False, False)[0]
        return output[1].to(a.dtype)

    def formula(a, b):
        """All gates have the same weights."""
        h, c = b[:2], b[2:4]
        for x in a.view(2, 2, 3):
            own, carried = x @ b[:3].T, h @ b[2:].T
            gate = (own + carried).sigmoid()
            c = gate * (c + (own + carried).tanh())
            h = (
                gate * c.tanh()
                if gates == 4
                else gate * h + (1 - gate) * (own + gate * carried).tanh()
            )
        return h

    return fused, formula


def for_each(a, b):
    x, y = [a, b[:4]], [a.exp(), b[1:].exp()]
    x = torch._foreach_addcdiv(torch._foreach_lerp(x, y, 0.25), x, torch._foreach_sqrt(y))
    x = torch._foreach_add(torch._foreach_mul(torch._foreach_addcmul(x, y, y), 0.5), y)
    x = torch._foreach_div(x, 8)
    return x[0] + x[1]


FOREACH = " ".join(
    f"_foreach_{op} _foreach_{op}_"
    for op in ("add", "mul", "div", "sqrt", "lerp", "addcmul", "addcdiv")
)
FLASH = "_scaled_dot_product_flash_attention_for_cpu"
# Their kernels have no float64.
SINGLE = {
    "convolution convolution_backward": both(convolution(F.conv2d)),
    "native_batch_norm": both(
        lambda a, b: F.batch_norm(a.T.repeat(2, 1, 4), None, None, b[0], b[1], True)
    ),
    f"{FLASH} {FLASH}_backward": both(
        lambda a, b: F.scaled_dot_product_attention(a[None, None], b[None, None], b[None, None])
    ),
    "lstm_layer": recurrent(torch.lstm, 4),
    "gru_layer": recurrent(torch.gru, 3),
    FOREACH: both(for_each),
}
NATIVE |= SINGLE


def scalar(f):
    return lambda *inputs: f(*inputs).sin().sum()


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def backward(f, a, b):
    a, b = leaves(a, b)
    reseed()
    result = f(a, b)
    result.sin().sum().backward()
    return result, a.grad, b.grad


def gradient_penalty(f, a, b):
    inputs = leaves(a, b)
    loss = scalar(f)(*inputs)
    slopes = torch.autograd.grad(loss, inputs, create_graph=True)
    return slopes, torch.autograd.grad(loss + sum(s.square().sum() for s in slopes), inputs)


def hessian_of_a_sum(f, a, b):
    """Here the gradient that backward is given has no graph of its own."""
    return torch.autograd.functional.vhp(lambda a, b: f(a, b).flatten()[0], (a, b), (a, b))


def batched_backward(f, a, b):
    return torch.autograd.functional.jacobian(f, (a, b), vectorize=True)


def forward_mode(f, a, b):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(a, forward_ad.make_dual(b, b.cos()))))


def forward_over_backward(f, a, b):
    a, b = leaves(a, b)
    with forward_ad.dual_level():
        (slope,) = torch.autograd.grad(scalar(f)(forward_ad.make_dual(a, a.cos()), b), b)
        return tuple(forward_ad.unpack_dual(slope))


def tangent_in_backward(f, a, b):
    a, b = leaves(a, b)
    result = f(a, b)
    with forward_ad.dual_level():
        grad = forward_ad.make_dual(torch.ones_like(result), result.detach().cos())
        return tuple(forward_ad.unpack_dual(torch.autograd.grad(result, a, grad)[0]))


def jvp(f, a, b):
    return func.jvp(f, (a, b), (a.cos(), b.cos()))


def vmap(f, a, b):
    batched = torch.vmap(f, (0, None), randomness="same")
    return backward(batched, torch.stack([a, a.cos()]), b)


def per_sample_gradients(f, a, b):
    gradients = torch.vmap(func.grad(scalar(f), (0, 1)), (0, None), randomness="same")
    return gradients(torch.stack([a, a.cos()]), b)


def compiled(f, a, b):
    torch.compiler.reset()
    return backward(torch.compile(f, backend="aot_eager") if a.is_mydev else f, a, b)


def compiled_forward_mode(f, a, b):
    torch.compiler.reset()
    run = torch.compile(forward_mode, backend="aot_eager") if a.is_mydev else forward_mode
    return run(f, a, b)


def vmap_of_backward(f, a, b):
    a, b = leaves(a, b)
    result = f(a, b)
    grads = torch.stack([result.detach().sin(), result.detach().cos()])
    return torch.vmap(lambda grad: torch.autograd.grad(result, (a, b), grad))(grads)


def traced(f, a, b):
    """On other values, which need no gradient."""
    trace = functools.partial(torch.jit.trace, lambda a, b: f(a, b), (a.cos(), b.cos()))
    return backward(trace() if a.is_mydev else f, a, b)


def autocast(f, a, b):
    return backward(torch.autocast(a.device.type, torch.bfloat16)(f), a.float(), b.float())


MODES = {
    "backward": backward,
    "gradient penalty": gradient_penalty,
    "hessian of a sum": hessian_of_a_sum,
    "batched backward": batched_backward,
    "forward_ad": forward_mode,
    "forward over backward": forward_over_backward,
    "tangent in backward": tangent_in_backward,
    "jvp": jvp,
    "jvp of jvp": lambda f, a, b: jvp(lambda a, b: jvp(f, a, b)[1], a, b),
    "func.hessian": lambda f, a, b: func.jacfwd(func.jacrev(scalar(f)), 1, randomness="same")(a, b),
    "vmap": vmap,
    "vmap of grad": per_sample_gradients,
    "vmap of backward": vmap_of_backward,
    "compile": compiled,
    "compiled forward_ad": compiled_forward_mode,
    "trace": traced,
    "checkpoint": lambda f, *x: backward(functools.partial(checkpoint, f, use_reentrant=False), *x),
    "reentrant": lambda f, *x: backward(functools.partial(checkpoint, f, use_reentrant=True), *x),
    "autocast": autocast,
}
# The cells that raise an error, and the words that name its cause.
REFUSED = {
    ("save_policy", "func.hessian"): "saved tensor hooks",
    ("save_policy", "vmap of grad"): "saved tensor hooks",
    # As on CUDA: torch has no such formula for this op.
    (DROPOUT, "forward over backward"): "forward AD with native_dropout_backward",
    (DROPOUT, "tangent in backward"): "forward AD with native_dropout_backward",
}
FORWARD_MODES = "forward_ad", "forward over backward", "jvp", "jvp of jvp"
for layer in ("lstm", "gru"):  # As on CUDA too.
    REFUSED[f"{layer}_layer", "vmap"] = "Batching rule not implemented"
    for mode in (*FORWARD_MODES, "tangent in backward", "func.hessian"):
        REFUSED[f"{layer}_layer", mode] = f"forward AD with .*_thnn_fused_{layer}_cell"


@pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", TOOLKIT | NATIVE)
def test_op_in_mode(name, mode):
    ours, plain = (TOOLKIT | NATIVE)[name]
    if ours is dropout:
        plain = functools.partial(plain, kept=kept_by_dropout(mode))
    dtype = torch.float32 if name in SINGLE else torch.float64
    inputs = [torch.randn(rows, 3, dtype=dtype) / 2 for rows in (4, 5)]

    def run(f, device):
        reseed()
        return MODES[mode](f, *(tensor.to(device) for tensor in inputs))

    if (name, mode) in REFUSED:
        with pytest.raises(RuntimeError, match=REFUSED[name, mode]):
            run(ours, "mydev")
        return
    try:
        expected = run(plain, "cpu")
    except RuntimeError:
        assert name in SINGLE  # torch lacks some of their derivatives and batching rules.
        with pytest.raises(RuntimeError):
            run(ours, "mydev")
        return
    tolerance = 2**-5 if mode == "autocast" else 2**-14 if name in SINGLE else None
    assert_close(run(ours, "mydev"), expected, check_device=False, rtol=tolerance, atol=tolerance)


def test_the_table_has_every_op():
    native = {name.partition("::")[2].partition(".")[0] for name in _C.native_ops()}
    # Which of the rows are native depends on the driver and the processor.
    assert native <= {op for row in NATIVE for op in row.split()}
    assert {*ops.__all__} <= {*TOOLKIT}
