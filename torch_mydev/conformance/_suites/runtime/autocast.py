"""Mixed precision, by the rules that torch lists for accelerators."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites.runtime import check, counting, expect_same

_LOWER = (torch.float16, torch.bfloat16)
_FRAGILE: dict[str, Callable[..., torch.Tensor]] = {
    "exp": torch.exp,
    "sum": torch.sum,
    "softmax": lambda t: t.softmax(1),
    "layer_norm": lambda t: F.layer_norm(t, (4,)),
    "mse_loss": lambda t: F.mse_loss(t, t.T),
}
_PRODUCTS: list[Callable[..., torch.Tensor]] = [
    torch.bmm,
    torch.matmul,
    F.conv1d,
    lambda a, b: F.linear(a, b[0]),
]


@contextlib.contextmanager
def _autocast(run: Run, dtype: torch.dtype) -> Iterator[None]:
    # torch asserts where a device has no autocast, and only warns where it lacks the dtype.
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*autocast")
        try:
            context = torch.autocast(run.device.type, dtype)
        except (AssertionError, RuntimeError, UserWarning) as error:
            raise NotImplementedError(str(error)) from error
    with context:
        yield


@check(_LOWER, needs=[torch.float32])
def lowers_products(run: Run, dtype: torch.dtype) -> None:
    host = counting(torch.float32, 1, 4, 4)
    there = host.to(run.device)
    for op in _PRODUCTS:
        with _autocast(run, dtype):
            result = op(there, there)
        expect_same(run, "a product under autocast", result, op(host, host).to(dtype), exact=False)


@check(_LOWER, needs=[torch.float32])
def widens_the_fragile(run: Run, dtype: torch.dtype) -> None:
    host = counting(torch.float32, 4, 4)
    there = host.to(run.device, dtype)
    for name, op in _FRAGILE.items():
        with _autocast(run, dtype):
            result = op(there)
        expect_same(run, f"{name} under autocast", result, op(host), exact=False)


@check(_LOWER, needs=[torch.float32])
def leaves_the_rest(run: Run, dtype: torch.dtype) -> None:
    host = counting(torch.float32, 4, 4)
    there = host.to(run.device)
    with _autocast(run, dtype):
        expect_same(run, "relu under autocast", there.relu(), host)
        expect_same(run, "a CPU product under autocast", host @ host, host.mm(host), on="cpu")
        run.expect((host @ host).dtype == torch.float32, "the device's autocast casts CPU tensors")
        with torch.autocast(run.device.type, enabled=False):
            expect_same(run, "a product with autocast off", there @ there, host @ host)
    with torch.autocast("cpu", torch.bfloat16):
        product = there @ there
    expect_same(run, "a product under the CPU's autocast", product, host @ host)


@check(_LOWER, needs=[torch.float32])
def gradients_keep_their_dtype(run: Run, dtype: torch.dtype) -> None:
    host = counting(torch.float32, 4, 4)
    weight = torch.ones(4, 4, device=run.device, requires_grad=True)
    with _autocast(run, dtype):
        loss = (host.to(run.device) @ weight).sum()
    (gradient,) = torch.autograd.grad(loss, weight)
    expect_same(run, "the gradient", gradient, host.T @ torch.ones(4, 4))


# GradScaler inverts its scale in float64 and counts its steps in int32, both on the device.
@check(needs=[torch.float32, torch.float64, torch.int32])
def grad_scaler(run: Run) -> None:
    weight = torch.ones(4, device=run.device, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=8)
    for slope, scale in ((1, 8), (torch.inf, 4)):  # The second step must be left out.
        optimizer.zero_grad()
        scaler.scale((weight * slope).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        expect_same(run, f"the weight after a slope of {slope}", weight, torch.full((4,), 0.75))
        run.expect(scaler.get_scale() == scale, f"the scale is {scaler.get_scale()}, not {scale}")
