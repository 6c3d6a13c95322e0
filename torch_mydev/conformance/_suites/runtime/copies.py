"""Copies to, from and on the device, in every dtype and layout."""

from collections.abc import Callable

import torch

from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites.runtime import (
    DTYPES,
    FLOAT8,
    check,
    counting,
    expect_same,
    second_device,
)

_VIEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "transposed": lambda t: t.transpose(0, 2),
    "sliced": lambda t: t[1:, ::2, 1:4],
    "0-d": lambda t: t[1, 2, 3],
    "empty": lambda t: t[:, :0],
}


@check(DTYPES, accelerator_only=False)
def round_trip(run: Run, dtype: torch.dtype) -> None:
    for shape in [(), (0,), (7,), (3, 1, 5), (1 << 18 | 1,)]:
        host = counting(dtype, *shape)
        expect_same(run, f"a copy of shape {shape}", host.to(run.device), host)


@check(DTYPES, accelerator_only=False)
def strided(run: Run, dtype: torch.dtype) -> None:
    host = counting(dtype, 3, 4, 5)
    for kind, view in _VIEWS.items():
        expect_same(run, f"a {kind} upload", view(host).to(run.device), view(host))
        expect_same(run, f"a {kind} clone", view(host.to(run.device)).clone(), view(host))

        expected = torch.zeros(3, 4, 5).to(dtype)
        view(expected).copy_(view(host))
        for source in ("cpu", run.device):
            for place in ("cpu", run.device):
                target = torch.zeros(3, 4, 5).to(dtype).to(place)
                view(target).copy_(view(host.to(source)))
                what = f"a copy from {source} into a {kind} view on {place}"
                expect_same(run, what, target, expected, on=place)


@check(DTYPES, accelerator_only=False)
def conversion(run: Run, dtype: torch.dtype) -> None:
    host = counting(dtype, 3, 5)
    for other in (torch.bool, torch.uint8, torch.int32, torch.float16, torch.float32):
        if run.leaves_out(other):
            continue
        expected = host.to(other)
        there = host.to(run.device)
        expect_same(run, f"an upload to {other}", host.to(run.device, other), expected)
        expect_same(run, f"a cast to {other}", there.to(other), expected)
        expect_same(run, f"a download to {other}", there.to("cpu", other), expected, on="cpu")
        back = expected.to(run.device).to(dtype)
        expect_same(run, f"a cast from {other}", back, expected.to(dtype))


@check((*FLOAT8, torch.float16, torch.bfloat16), accelerator_only=False, needs=[torch.float32])
def rounding(run: Run, dtype: torch.dtype) -> None:
    """Each neighbouring pair of values has a tie between them, which goes to the even one."""
    bits = torch.arange(1 << 8 * dtype.itemsize).to((torch.uint8, torch.int16)[dtype.itemsize - 1])
    every = bits.view(dtype)
    expect_same(run, "every value, widened", every.to(run.device).float(), every.float())
    finite = every.double()[every.double().isfinite()].unique()
    normal = finite[finite.abs() >= torch.finfo(torch.float32).tiny]
    between = torch.cat([normal[:-1].lerp(normal[1:], w) for w in (0.25, 0.5, 0.75)]).float()
    expect_same(run, "a rounding cast", between.to(run.device).to(dtype), between.to(dtype))


@check(accelerator_only=False)
def broadcast(run: Run) -> None:
    row = counting(torch.float32, 5)
    for source in ("cpu", run.device):
        target = torch.empty(3, 5, device=run.device).copy_(row.to(source))
        expect_same(run, f"a broadcast from {source}", target, row.expand(3, 5))
        with run.expect_error("a copy between shapes that do not broadcast", RuntimeError):
            target.copy_(row[:2].to(source))


@check(accelerator_only=False, needs=[torch.complex64])
def conjugate_and_negative_bits(run: Run) -> None:
    host = counting(torch.complex64, 2, 3)
    for kind, lazy in (("conjugate", torch.conj), ("negative", torch._neg_view)):
        expected = lazy(host).clone()
        expect_same(run, f"a {kind} upload", lazy(host).to(run.device), expected)
        expect_same(run, f"a {kind} download", lazy(host.to(run.device)).cpu(), expected, on="cpu")
        target = torch.empty_like(host, device=run.device)
        lazy(target).copy_(host)
        expect_same(run, f"a copy into a {kind} view", target, expected)


@check(accelerator_only=False)
def memory_format(run: Run) -> None:
    host = counting(torch.float32, 2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    there = host.to(run.device)
    expect_same(run, "a channels-last upload", there, host)
    for what, moved in (("an upload", there), ("a download", there.cpu())):
        run.expect(moved.stride() == host.stride(), f"{what} does not keep channels-last strides")


@check(accelerator_only=False)
def overlap(run: Run) -> None:
    there = counting(torch.float32, 8).to(run.device)
    with run.expect_error("a copy between overlapping views", RuntimeError, "memory location"):
        there[1:].copy_(there[:-1])
    with run.expect_error("a copy into an expanded tensor", RuntimeError, "memory location"):
        there[:1].expand(4).copy_(there[4:])


@check(DTYPES, accelerator_only=False)
def item(run: Run, dtype: torch.dtype) -> None:
    host = counting(dtype, 4)
    actual, expected = host.to(run.device)[1].item(), host[1].item()
    run.expect(repr(actual) == repr(expected), f"item() gives {actual!r}, not {expected!r}")


@check(accelerator_only=False)
def resize(run: Run) -> None:
    host = counting(torch.float32, 6)
    there = host.to(run.device, copy=True)
    view = there[2:]
    there.resize_(1 << 16)
    expect_same(run, "the start of a tensor that grew", there[:6], host)
    there.fill_(1)
    expect_same(run, "a view of a tensor that grew", view, torch.ones(4))


@check(accelerator_only=False, needs=[torch.float32, torch.int64])
def other_layouts(run: Run) -> None:
    dense = counting(torch.float32, 4, 6)
    for host in (
        dense.to_sparse(),
        *(dense.to_sparse(layout=layout) for layout in (torch.sparse_csr, torch.sparse_csc)),
        *(dense.to_sparse_bsr((2, 3)), dense.to_sparse_bsc((2, 3))),
        torch.nested.nested_tensor([dense[:1], dense[1:]]),
        torch.nested.nested_tensor([dense[:1], dense[1:]], layout=torch.jagged),
    ):
        expect_same(run, f"a {host.layout} upload", host.to(run.device), host)


@check()
def between_devices(run: Run) -> None:
    other = second_device(run)
    host = counting(torch.float32, 3, 4, 5)
    dtype = torch.float32 if run.leaves_out(torch.float16) else torch.float16
    for kind, view in _VIEWS.items():
        moved = view(host.to(run.device)).to(other, dtype)
        expect_same(run, f"a {kind} copy to {other}", moved, view(host).to(dtype), on=other)


@check(accelerator_only=False)
def gradient(run: Run) -> None:
    host = counting(torch.float32, 5).requires_grad_()
    host.to(run.device).square().cpu().sum().backward()
    assert host.grad is not None
    expect_same(run, "a gradient through two copies", host.grad, 2 * host.detach(), on="cpu")


@check(accelerator_only=False)
def tied_weights(run: Run) -> None:
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model.to(run.device)
    run.expect(model[1].weight is model[0].weight, "Module.to() unties shared weights")
