import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from support.memory import peak_bytes
from torch_mydev.ops import _linear_cross_entropy, _linear_cross_entropy_tiles, linear_cross_entropy


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(_linear_cross_entropy, "_CHUNK_ELEMENTS", 24)
    monkeypatch.setattr(_linear_cross_entropy_tiles, "_ON_CPU", (6, 6))


def with_gradients(function, device, **arguments):
    moved = {
        name: value.detach().to(device).requires_grad_(value.requires_grad)
        if torch.is_tensor(value)
        else value
        for name, value in arguments.items()
    }
    loss = function(**moved)
    grad = (torch.arange(loss.numel()) % 3 + 2).view(loss.shape).to(loss)
    return loss, *torch.autograd.grad(
        loss, [t for t in moved.values() if getattr(t, "requires_grad", 0)], grad
    )


def leaf(*shape, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype, requires_grad=True)


def test_takes_torchs_arguments():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(linear_cross_entropy) == parameters(F.linear_cross_entropy)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("batch", "outputs"), [((11,), (5,)), ((), (5,)), ((7,), (5, 2)), ((0,), (5,))], ids=str
)
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("probabilities", [False, True])
def test_matches_torch(device, reduction, batch, outputs, extras, probabilities):
    arguments = {
        "input": leaf(*batch, 3),
        "linear_weight": leaf(*outputs, 3),
        "reduction": reduction,
    }
    arguments["target"] = (
        leaf(*batch, *outputs) if probabilities else torch.randint(5, batch + outputs[1:])
    )
    if extras:
        arguments |= {"linear_bias": leaf(*outputs), "label_smoothing": 0.1}
        arguments |= (
            {"weight": leaf(5)}
            if probabilities
            else {"weight": leaf(5).detach(), "ignore_index": 1}
        )
    actual = with_gradients(linear_cross_entropy, device, **arguments)
    expected = with_gradients(F.linear_cross_entropy, "cpu", **arguments)
    assert_close(actual, expected, check_device=False, equal_nan=True)


@pytest.mark.usefixtures("small_chunks")
def test_gradcheck_and_checkpoint(device):
    target = torch.arange(9, device=device) % 5
    inputs = [leaf(n, 3).detach().to(device).requires_grad_() for n in (9, 5)]
    assert torch.autograd.gradcheck(lambda x, w: linear_cross_entropy(x, w, target), inputs)
    assert torch.autograd.gradcheck(
        lambda x, w: checkpoint(linear_cross_entropy, x, w, target, use_reentrant=False), inputs
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaled_loss(device, dtype):
    arguments = {
        "input": leaf(4000, 8, dtype=torch.float32),
        "linear_weight": leaf(300, 8, dtype=torch.float32),
    }
    arguments["target"] = torch.randint(300, (4000,))

    def scaled(function):
        return torch.autocast(device, dtype)(lambda **k: function(**k) * 1024)

    actual = with_gradients(scaled(linear_cross_entropy), device, **arguments)
    expected = with_gradients(lambda **k: F.linear_cross_entropy(**k) * 1024, device, **arguments)
    assert actual[0].dtype == torch.float32
    for ours, exact in zip(actual, expected, strict=True):
        assert (ours - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm()


def test_all_ignored_is_nan_with_zero_gradient(device):
    arguments = {"input": leaf(3, 2), "linear_weight": leaf(4, 2), "target": torch.full((3,), -100)}
    loss, *grads = with_gradients(linear_cross_entropy, device, **arguments)
    assert loss.isnan()
    assert not any(grad.any() for grad in grads)


def test_full_logits_are_never_held():
    x, w = (torch.randn(n, 8, device="mydev", requires_grad=True) for n in (4096, 16000))
    target = torch.arange(4096, device="mydev")
    assert peak_bytes(lambda: linear_cross_entropy(x, w, target).backward()) < 4096 * 16000 * 4 / 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(2, 2, 3)}, "input must have 1 or 2"),
        ({"linear_weight": torch.ones(5, 4)}, "linear_weight of shape"),
        ({"linear_bias": torch.ones(4)}, "linear_bias must have shape"),
        ({"target": torch.ones(3).long()}, "target must have shape"),
        ({"target": torch.ones(2, 5), "ignore_index": 0}, "ignore_index"),
        ({"reduction": "max"}, "reduction 'max'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {
        "input": torch.ones(2, 3),
        "linear_weight": torch.ones(5, 3),
        "target": torch.arange(2),
    }
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**arguments | change)


@pytest.mark.parametrize("weight", [None, torch.rand(256)])
def test_byte_targets_count_the_class_that_wraps_to_ignore_index(device, weight):
    arguments = {"input": leaf(4, 3, dtype=torch.float32), "weight": weight}
    arguments |= {"linear_weight": leaf(256, 3, dtype=torch.float32), "label_smoothing": 0.1}
    target = torch.tensor([0, 156, 255, 156])
    actual = with_gradients(linear_cross_entropy, device, target=target.byte(), **arguments)
    expected = with_gradients(F.linear_cross_entropy, "cpu", target=target, **arguments)
    assert_close(actual, expected, check_device=False)


def test_only_a_second_derivative_minds_a_changed_input():
    x, w, target = leaf(3, 2), leaf(4, 2), torch.arange(3)
    expected = torch.autograd.grad(F.linear_cross_entropy(x, w, target), w)
    hidden = x * 1
    loss = linear_cross_entropy(hidden, w, target)
    hidden.zero_()
    assert_close(torch.autograd.grad(loss, w, retain_graph=True), expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(loss, w, create_graph=True)


def test_input_from_inference_mode():
    with torch.inference_mode():
        x = torch.randn(3, 2, dtype=torch.float64)
    w, target = leaf(4, 2), torch.arange(3)
    losses = linear_cross_entropy(x, w, target), F.cross_entropy(x.clone() @ w.T, target)
    assert_close(*(torch.autograd.grad(loss, w) for loss in losses))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize(("rows", "features"), [(128, 512), (1024, 128)])
def test_less_memory_than_torch_takes_either_way(dtype, is_trained, rows, features):
    x, w = (torch.randn(n, features, device="mydev", dtype=dtype) for n in (rows, 6000))
    sources = [t.requires_grad_() for t in (x, w)[: 1 + is_trained]]
    target, options = torch.arange(rows, device="mydev"), torch.nn.LinearCrossEntropyOptions()

    def peak(function, **more):
        return peak_bytes(lambda: torch.autograd.grad(function(x, w, target, **more), sources))

    ours = peak(linear_cross_entropy)
    assert ours <= peak(F.linear_cross_entropy)
    assert ours <= peak(F.linear_cross_entropy, options=options) + 2**19  # The smallest tile.


def test_it_follows_a_chunk_size_and_skips_ignored_rows():
    x, w = (torch.randn(n, 256, device="mydev", requires_grad=True) for n in (512, 4000))
    target = torch.arange(512, device="mydev")

    def peak(rows):
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows)
        return peak_bytes(
            lambda: torch.autograd.grad(linear_cross_entropy(x, w, target, options=options), w)
        )

    assert peak(8) - w.nbytes - x.nbytes < 2 * 8 * 4000 * 4 < peak(256) - w.nbytes - x.nbytes
    flops = []
    for kept in (512, 128):
        with FlopCounterMode(display=False) as counter:
            _linear_cross_entropy_tiles.Sweep(
                x.detach(),
                w.detach(),
                None,
                target.where(target < kept, -100),
                None,
                [False] * 5,
                -100,
                0,
                x.dtype,
                0,
            ).run(x.new_ones(()))
        flops.append(counter.get_total_flops())
    assert flops == [2 * 256 * 4000 * kept for kept in (512, 128)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rows_that_are_sure_keep_their_small_gradients(device, dtype):
    w = torch.randn(300, 64).to(dtype)
    arguments = {"input": w[:40] / 2, "linear_weight": w.clone(), "target": torch.arange(40)}
    exact = {k: v.double() if v.is_floating_point() else v for k, v in arguments.items()}
    for one in (arguments, exact):
        one["input"].requires_grad_(), one["linear_weight"].requires_grad_()
    actual = with_gradients(linear_cross_entropy, device, **arguments)
    for ours, expected in zip(
        actual, with_gradients(F.linear_cross_entropy, "cpu", **exact), strict=True
    ):
        assert (
            ours.cpu().double().dist(expected)
            < (1e-4 if dtype == torch.float32 else 0.15) * expected.norm()
        )


@pytest.mark.parametrize("bad", [5, -1])
def test_a_target_out_of_range_raises(device, bad):
    x, w = torch.ones(2, 3, device=device), torch.ones(5, 3, device=device)
    with pytest.raises(IndexError, match=f"Target {bad} is out of bounds"):
        linear_cross_entropy(x, w, torch.tensor([0, bad], device=device))
