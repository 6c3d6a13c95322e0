import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support import run_python, run_tests
from support.memory import peak_bytes
from torch_mydev.autograd import (
    Cast,
    Hooks,
    Offload,
    Quantize,
    Sparsify,
    measure_policy,
    save_policy,
)
from torch_mydev.autograd._save_policy import policy_for_other_threads
from torch_mydev.ops import linear_cross_entropy

BFLOAT16 = Cast(torch.bfloat16)
POLICIES = [BFLOAT16, Quantize(), Sparsify(1.0), Offload(), Hooks(torch.clone, lambda t: t), None]


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def activation(device="cpu", size=2048):
    return torch.randn(size, device=device, requires_grad=True) * 1


def rows(report):
    return {name: tuple(vars(row).values()) for name, row in report.items()}


def seen_by(policy, tensor):
    """The value that backward gets for a saved tensor."""
    weight = torch.ones_like(tensor, requires_grad=True)
    with save_policy(default=policy) as report:
        product = (weight * 1) * tensor
    return torch.autograd.grad(product, weight, torch.ones_like(product))[0], report[
        "mul"
    ].bytes_after


def test_each_op_gets_its_policy_and_the_report_counts(device):
    x = activation(device)
    with save_policy({"gelu": BFLOAT16, "softmax": Sparsify(1.0)}) as report:
        F.gelu(x).softmax(0).mul(2).sin()
    assert rows(report) == {
        "gelu": (1, 8192, 4096),
        "softmax": (1, 8192, 0),
        "sin": (1, 8192, 8192),
    }
    assert str(report).splitlines()[-1].split() == ["total", "3", "24,576", "12,288"]


@pytest.mark.parametrize(
    ("key", "function"),
    [
        (F.gelu, F.gelu),
        (F.softmax, lambda x: x.softmax(0)),
        (torch.Tensor.sin, torch.sin),
        (torch.ops.aten.sin.default, torch.sin),
        (" aten::Sin ", torch.sin),
        ("relu", torch.relu_),
        ("normalize", lambda x: F.normalize(x, dim=0)),
        (F.normalize, lambda x: F.normalize(x, dim=0)),
        ("cross_entropy", lambda x: F.cross_entropy(x, torch.tensor(0, device=x.device))),
        (Cube, Cube.apply),
    ],
)
def test_forms_of_key(device, key, function):
    seen, x = [], activation(device)
    with save_policy({key: Hooks(lambda t: (seen.append(t), t)[1], lambda t: t)}):
        x.cos()
        assert not seen
        function(x)
    assert seen


def test_a_librarys_function_is_not_taken_for_the_op_of_its_name():
    def sin(x):
        return x.cos()

    sin.__module__ = "torchlike.functional"
    with save_policy({sin: BFLOAT16}) as report:
        sin(activation())
    assert rows(report) == {"sin": (1, 8192, 4096)}


def test_sees_linear_inside_attention_and_the_innermost_key_wins(device):
    attention, x = nn.MultiheadAttention(32, 2).to(device), activation(device).view(8, 8, 32)
    keys = {F.multi_head_attention_forward: BFLOAT16, "linear": Quantize(), "softmax": None}
    with save_policy(keys) as report:
        attention(x, x, x)
    assert report["linear"].tensors == 2
    assert report["linear"].bytes_after < report["linear"].bytes_before / 3
    assert report["softmax"].bytes_after == report["softmax"].bytes_before
    outer = report["multi_head_attention_forward"]
    assert outer.bytes_after == outer.bytes_before / 2


@pytest.mark.parametrize("policy", POLICIES[:4])
def test_parameters_and_their_views_are_left_alone(device, policy):
    layer, x = nn.Linear(64, 64).to(device).requires_grad_(False), activation(device).view(32, 64)
    with save_policy(default=policy) as report:
        y = layer(x)
    assert not report
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], torch.ones_like(y) @ layer.weight)


def test_tensor_saved_twice_is_packed_once(device):
    x = activation(device)
    with save_policy(default=BFLOAT16) as report:
        y = x.sin().sum() + x.view(32, 64).cos().sum()
    assert rows(report) == {"sin": (1, 8192, 4096)}
    rounded = x.bfloat16().float()
    assert_close(torch.autograd.grad(y, x)[0], rounded.cos() - rounded.sin())


@pytest.mark.parametrize("policy", POLICIES)
def test_changing_a_saved_tensor_raises(device, policy):
    x = activation(device)
    with save_policy(default=policy):
        y = x.sin()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("policy", POLICIES)
def test_graph_is_freed_without_the_collector(device, policy):
    gc.disable()
    try:
        with save_policy(default=policy):
            y = activation(device).exp()
        storage = weakref.ref(y.untyped_storage())
        del y
        assert storage() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    "make", [torch.randn, lambda n: torch.randn(n).relu(), lambda n: -torch.rand(n), torch.zeros]
)
def test_quantize_is_within_a_step_and_keeps_signs(device, bits, make):
    x = make(3003).view(3, 1001).t().to(device)
    seen, size = seen_by(Quantize(bits), x)
    step = (x.max().clamp_min(0) - x.min().clamp_max(0)) / (2**bits - 2)
    assert (seen - x).abs().max() <= step * (1 + 1e-6)
    assert torch.equal(seen.sign(), x.sign())
    assert size == 12 * (256 * bits // 8 + 8)


def test_sparsify_drops_only_small_values_and_only_where_it_pays(device):
    x = torch.tensor([0.5, -2, float("nan"), *[0.1] * 7], device=device)
    expected = torch.tensor([0, -2, float("nan"), *[0] * 7], device=device)
    assert_close(seen_by(Sparsify(0.5), x), (expected, 16), equal_nan=True)
    assert_close(seen_by(Sparsify(0.01), x), (x, 40), equal_nan=True)


@pytest.mark.parametrize(
    "policy",
    [Offload(), Sparsify(0), Hooks(lambda t: [t.cpu(), t.device], lambda p: p[0].to(p[1]))],
)
def test_exact_policies_pass_gradcheck(device, policy):
    def function(x):
        with save_policy(default=policy):
            return (x.repeat(200).view(20, 30).t().relu() * x[0]).sin().sum()

    x = torch.tensor([-1, -2, 0.5], dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(function, x)
    assert torch.autograd.gradgradcheck(function, x)


def test_contexts_nest():
    x = activation()
    with save_policy({"sin": BFLOAT16, "cos": BFLOAT16}) as outer:
        with save_policy({"cos": None}) as inner:
            kept = x.sin().cos()
        kept = kept.cos()
    assert rows(inner) == {"sin": (1, 8192, 4096), "cos": (1, 8192, 8192)}
    assert rows(outer)["cos"] == (2, 16384, 12288)


def test_policy_stays_on_its_thread():
    with save_policy(default=BFLOAT16) as report:
        elsewhere = ThreadPoolExecutor().submit(lambda: activation().sin()).result()
        assert not report
        here = activation().sin()
    assert elsewhere.requires_grad and here.requires_grad
    assert report["sin"].tensors == 1


def test_policy_is_carried_to_threads_that_save_at_once(device):
    xs, results, start = [activation(device) for _ in range(4)], {}, threading.Barrier(4)

    def work(carried, i):
        with carried():
            start.wait()
            results[i] = sum(xs[i].sin().sum() + (xs[i] * 2).amax() for _ in range(50))
            (xs[i] * 1).cos()

    def spawn():
        carried = policy_for_other_threads()
        threads = [threading.Thread(target=work, args=(carried, i)) for i in range(4)]
        for method in (threading.Thread.start, threading.Thread.join):
            list(map(method, threads))

    with save_policy({"sin": BFLOAT16, spawn: Quantize()}) as report:
        spawn()
    assert rows(report)["sin"] == (4, 4 * 8192, 4 * 4096)
    assert rows(report)["spawn"] == (4 * 51, 4 * 51 * 8192, 4 * (50 * 8192 + 2112))
    for i, x in enumerate(xs):
        expected = 50 * (x.bfloat16().float().cos() + 2 * (x == x.max()))
        assert_close(torch.autograd.grad(results[i], x)[0], expected, rtol=1e-5, atol=1e-4)


def test_a_checkpoints_hooks_are_not_carried_to_threads():
    def work(carried, x):
        with carried():
            results.append(x.sin())

    def spawn(x):
        thread = threading.Thread(target=work, args=(policy_for_other_threads(), x))
        thread.start()
        thread.join()

    x, results = activation(), []
    checkpoint(save_policy()(spawn), x, use_reentrant=False)
    assert_close(torch.autograd.grad(results[0].sum(), x)[0], x.cos())
    assert len(results) == 1


@pytest.mark.parametrize("where", ["outside", "inside"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_offload_under_autocast_and_checkpoint(device, where, reentrant):
    block = nn.TransformerEncoderLayer(32, 2, 64).to(device)
    x = torch.randn(16, 8, 32, device=device, requires_grad=True)

    def gradient(policies):
        def run(x):
            with save_policy(policies if where == "inside" else {}):
                return block(x)

        torch.manual_seed(1)
        with (
            torch.autocast(device, torch.bfloat16),
            save_policy(policies if where == "outside" else {}),
        ):
            y = block(checkpoint(run, x, use_reentrant=reentrant))
        x.grad = None
        y.square().sum().backward()
        return x.grad

    assert torch.equal(gradient({"linear": Offload(), "layer_norm": Offload()}), gradient({}))


@pytest.mark.usefixtures("backward_thread")
def test_offload_gives_identical_gradients_and_halves_memory():
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(32, 2, 128, dropout=0.0) for _ in range(12))
    ).mydev()
    x, grads, policy = torch.randn(64, 16, 32, device="mydev"), [], Offload()

    def step(policy):
        with save_policy(default=policy):
            loss = model(x).square().sum()
        grads.append([g.cpu() for g in torch.autograd.grad(loss, list(model.parameters()))])

    plain, *offloaded = (peak_bytes(lambda p=p: step(p)) for p in (None, policy, policy))
    assert max(offloaded) <= plain / 2
    assert_close(grads[1:], [grads[0]] * 2, rtol=0, atol=0)


def test_offload_over_a_slow_link():
    run_tests(__file__, "-k", "offload and not slow_link", MYDEV_LINK_BANDWIDTH="50MB/s")


def test_toolkit_works_without_the_device():
    code = """
        import torch, torch_mydev
        from torch_mydev import autograd, nn, ops
        x = torch.randn(4, 4, requires_grad=True)
        with autograd.save_policy({"sin": autograd.Cast(torch.bfloat16)}) as report:
            y = nn.split_grad(torch.nn.Linear(4, 4))(ops.cdist_softmax(x, x).sin())
        y = torch_mydev.autograd.iterate(torch.cos, y, 3)
        ops.linear_cross_entropy(y, x, torch.arange(4)).backward()
        assert report["sin"].bytes_after == 32 and x.grad.isfinite().all()
        assert not hasattr(torch, "mydev") and not torch.accelerator.is_available()
    """
    run_python(code, MYDEV_ACTIVATE=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: save_policy({"gleu": None}), "no op named 'gleu'; did you mean .*'gelu'"),
        (lambda: save_policy({3: None}), "a key must be"),
        (lambda: save_policy({torch.Tensor: None}), "a key must be"),
        (lambda: save_policy({"lm_head": None}), r"For modules of that name, write '\*lm_head'"),
        (lambda: measure_policy(nn.ReLU(), torch.ones), "no parameter of the model"),
        (lambda: save_policy({"gelu": None, F.gelu: None}), "two keys mean gelu"),
        (lambda: save_policy({"gelu": Offload}), "policy for 'gelu'"),
        (lambda: save_policy(default=torch.float16), "policy for 'default'"),
        (lambda: Cast(torch.int8), "dtype must be"),
        (lambda: Cast(torch.float8_e8m0fnu), "dtype must be"),
        (lambda: Quantize(3), "bits must be"),
        (lambda: Sparsify(-1), "threshold must be"),
        (lambda: Hooks(torch.clone, None), "unpack must be"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message), make():
        pass


def test_keys_reach_attentions_softmax_and_python_functions():
    x = activation().view(1, 2, 32, 32)
    with save_policy({"softmax": BFLOAT16, torch.norm: BFLOAT16}) as report:
        torch.norm(F.scaled_dot_product_attention(x, x, x, dropout_p=0.1))
    assert all(
        report[key].bytes_after == report[key].bytes_before / 2 for key in ("softmax", "norm")
    )


def test_weights_under_autocast_and_finished_gradients_are_not_packed():
    layer, x, target = nn.Linear(64, 64), activation().view(32, 64), torch.arange(32)

    def gradients(policy):
        with save_policy(default=policy):
            loss = linear_cross_entropy(x, layer.weight, target)
            with torch.autocast("cpu"):
                loss = loss + layer(x).sum()
        return torch.autograd.grad(loss, x)

    assert_close(gradients(Quantize(2)), gradients(None), rtol=0, atol=0)


def block():
    return nn.ModuleDict({"mlp": nn.Sequential(nn.Linear(64, 64), nn.GELU()), "out": nn.Softplus()})


class Blocks(nn.ModuleList):
    def forward(self, x):
        for one in self:
            x = one["out"](one["mlp"](x))
        return x


@pytest.mark.parametrize(
    ("keys", "packed"),
    [
        (lambda model: {model[1]["mlp"]: BFLOAT16}, {"Sequential": 2}),
        (lambda model: {nn.GELU: BFLOAT16}, {"GELU": 2}),
        (lambda model: {nn.Module: BFLOAT16, "gelu": None}, {"Module": 4}),
        (lambda model: {"*.mlp": BFLOAT16, "0.mlp.1": None}, {"*.mlp": 3}),
        (lambda model: {"mlp.1": BFLOAT16, nn.GELU: None}, {"mlp.1": 2}),
        (
            lambda model: {model[0]["out"]: BFLOAT16, model[1]["out"]: BFLOAT16},
            {"Softplus 0": 1, "Softplus 1": 1},
        ),
    ],
)
def test_modules_their_classes_and_their_names_are_keys(keys, packed):
    model = Blocks([block(), block()])
    with save_policy(keys(model)) as report:
        model(activation().view(32, 64))
    assert {k: r.tensors for k, r in report.items() if r.bytes_after < r.bytes_before} == packed


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match=r"like \*.attn"), save_policy({"*.attn": BFLOAT16}):
        Blocks([block()])(activation().view(32, 64))


class Cast16(nn.Linear):
    def forward(self, x):
        return x.half() @ self.weight.half()


@pytest.mark.parametrize(
    ("make", "autocast"),
    [
        (lambda: nn.Linear(64, 64).requires_grad_(False), True),
        (lambda: nn.Conv1d(32, 32, 3).requires_grad_(False), True),
        (lambda: Cast16(64, 64).requires_grad_(False), False),
        (lambda: Cast16(64, 64), False),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 64)), True),
    ],
)
def test_copies_of_weights_are_not_packed(device, make, autocast):
    layer, x, grads = make().to(device), activation(device).view(32, 64), []
    for policy in (None, Quantize(2)):
        with save_policy(default=policy), torch.autocast(device, torch.bfloat16, autocast):
            grads += torch.autograd.grad(layer(x).sum(), x)
    assert torch.equal(*grads)


@pytest.mark.parametrize("policy", [Quantize(), Cast(torch.float8_e4m3fn), Sparsify(2)], ids=str)
def test_packing_and_unpacking_need_small_temporaries(policy):
    x = activation("mydev", 4_000_001).bfloat16()

    seen = []

    def step():
        with save_policy(default=policy):
            seen.append(x.sin().grad_fn._saved_self)

    assert peak_bytes(step) < 2.4 * x.nbytes  # The packed half, and what it unpacks to.
    assert_close(seen[0], x, atol=getattr(policy, "threshold", 0.05), rtol=0.07)  # A step.


def test_measuring_gives_each_keys_error_and_leaves_the_model(device):
    layers = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.GELU(), nn.Linear(64, 1)
    model, x = nn.Sequential(*layers).to(device), torch.randn(32, 64, device=device)
    policies = {"gelu": Quantize(2), nn.BatchNorm1d: BFLOAT16}
    torch.manual_seed(1)
    costs = measure_policy(model, lambda: model(x).sum(), policies)
    assert list(costs) == ["gelu", "BatchNorm1d", "all"] and "gradient error" in str(costs)
    assert [cost.bytes_saved for cost in costs.values()] == [7616, 4096, 7616 + 4096]
    assert model[0].weight.grad is None and not model[1].running_mean.any()

    grads = []
    for keys in ({}, {"gelu": Quantize(2)}):
        torch.manual_seed(1)
        with save_policy(keys):
            loss = model(x).sum()
        grads.append(nn.utils.parameters_to_vector(torch.autograd.grad(loss, model.parameters())))
    assert costs["gelu"].error == pytest.approx(
        float(grads[0].dist(grads[1]) / grads[0].norm()), 1e-3
    )
    assert 0 < costs["BatchNorm1d"].error < 0.01 < costs["gelu"].error
