import pytest
import torch
import torch.nn.functional as F
from torch import mydev, nn

from support import assert_matches, launches

HALVES = [torch.float16, torch.bfloat16]


def test_op_lists_are_cudas():
    def ops(key):
        names = torch._C._dispatch_get_all_op_names()
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        return {name for name in names if name.startswith("aten::") and has_kernel(name, key)}

    cudas = {name for name in ops("AutocastCUDA") if "cudnn" not in name}
    assert ops("AutocastPrivateUse1") == cudas | {"aten::cross_entropy_loss"}


@pytest.mark.parametrize("dtype", HALVES)
def test_each_policy(dtype):
    x = torch.rand(4, 4, device="mydev")
    with torch.autocast("mydev", dtype):
        low = x @ x
        assert {t.dtype for t in (low, low.relu(), F.conv1d(x[None], x[..., None]))} == {dtype}
        wide = low.exp(), low.softmax(0), low.sum(), low.norm(), torch.atan2(low, x)
        assert {t.dtype for t in wide} == {torch.float32}
        assert (x.double() @ x.double()).dtype == torch.float64
        assert (x.cpu() @ x.cpu()).dtype == torch.float32
        with pytest.raises(RuntimeError, match="unsafe to autocast"):
            F.binary_cross_entropy(x, x)
    assert_matches(low, x.cpu().to(dtype) @ x.cpu().to(dtype))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("weight", [None, torch.float32, *HALVES])
@pytest.mark.parametrize("probabilities", [False, True])
def test_cross_entropy_stays_fused_and_returns_float32(dtype, weight, probabilities):
    logits = torch.randn(64, 1000).to(dtype)
    target = torch.randn(64, 1000).softmax(1) if probabilities else torch.arange(64)
    weight = None if weight is None else torch.rand(1000).to(weight)
    wide = logits.float().requires_grad_()
    expected = F.cross_entropy(wide, target, None if weight is None else weight.float())
    expected.backward()

    moved = [t if t is None else t.mydev() for t in (logits, target, weight)]
    before = mydev.memory_stats()["requested_bytes.all.allocated"]
    with launches() as names, mydev.amp.autocast(dtype=dtype):
        loss = F.cross_entropy(moved[0].requires_grad_(), *moved[1:])
    assert "cross_entropy_forward" in names
    assert mydev.memory_stats()["requested_bytes.all.allocated"] - before < logits.nbytes / 10
    loss.backward()
    assert_matches((loss, moved[0].grad), (expected, wide.grad.to(dtype)))


def test_cross_entropy_returns_float32_when_compiled():
    x, target = torch.randn(4, 4, device="mydev"), torch.arange(4, device="mydev")

    @torch.autocast("mydev")
    def loss(x):
        return F.cross_entropy(x @ x, target)

    assert_matches(torch.compile(loss, backend="aot_eager", fullgraph=True)(x), loss(x).cpu())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "make", [lambda **k: torch.amp.GradScaler("mydev", **k), mydev.amp.GradScaler]
)
def test_grad_scaler_skips_overflows_then_trains(make, fused):
    model = nn.Sequential(nn.Linear(8, 16), nn.LSTM(16, 8)).mydev()
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), 0.05, fused=fused),
        make(init_scale=2.0**30),
    )
    x, losses = torch.randn(32, 8, device="mydev"), []
    for _ in range(60):
        with torch.autocast("mydev"):
            loss = F.cross_entropy(model(x)[0] * 5, x.argmax(1))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[0] == losses[1] > 5 * losses[-1]
    assert 1 < scaler.get_scale() < 2**29


def test_custom_function_decorators():
    class Product(torch.autograd.Function):
        @staticmethod
        @mydev.amp.custom_fwd(cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @mydev.amp.custom_bwd
        def backward(ctx, grad):
            return grad

    with mydev.amp.autocast():
        assert Product.apply(torch.ones(2, 2, device="mydev").half()).dtype == torch.float32
