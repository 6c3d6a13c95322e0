"""Seeds and states of random number generators."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites.runtime import check, device_function, expect_same


def _draw(run: Run, generator: torch.Generator | None = None) -> torch.Tensor:
    return torch.rand(16, device=run.device, generator=generator).cpu()


@check(accelerator_only=False)
def manual_seed(run: Run) -> None:
    draws = []
    for seed in (1, 1, 2, 1 << 63):
        torch.manual_seed(seed)
        draws.append(_draw(run))
    run.expect(torch.equal(draws[0], draws[1]), "the same seed gives other numbers")
    run.expect(len(torch.stack(draws).unique(dim=0)) == 3, "two seeds give the same numbers")
    run.expect(not torch.equal(draws[3], _draw(run)), "the generator does not advance")


@check(needs=[torch.float32, torch.int64, torch.bool])
def apart_from_the_cpu(run: Run) -> None:
    state = torch.get_rng_state()
    _draw(run)
    F.dropout(torch.ones(16, device=run.device))
    torch.randperm(16, device=run.device)
    run.expect(
        torch.equal(state, torch.get_rng_state()), "device ops draw from the CPU's generator"
    )


@check()
def default_state(run: Run) -> None:
    _draw(run)
    state = device_function(run, "get_rng_state")(run.device)
    run.expect(state.dtype == torch.uint8 and state.is_cpu, "the state is not CPU bytes")
    first = _draw(run)
    device_function(run, "set_rng_state")(state, run.device)
    expect_same(run, "a draw from a restored state", _draw(run), first, on="cpu")


@check(accelerator_only=False)
def own_generator(run: Run) -> None:
    expected_default = _draw(run)
    torch.manual_seed(0)
    generator = torch.Generator(run.device).manual_seed(7)
    run.expect(generator.initial_seed() == 7, "initial_seed() is not the seed")
    first = _draw(run, generator)
    state = generator.get_state()
    second = _draw(run, generator)
    run.expect(not torch.equal(first, second), "the generator does not advance")

    twin = torch.Generator(run.device).manual_seed(7)
    expect_same(run, "a draw from the same seed", _draw(run, twin), first, on="cpu")
    twin.manual_seed(8).set_state(state)
    expect_same(run, "a draw from the same state", _draw(run, twin), second, on="cpu")
    expect_same(run, "the default generator's next draw", _draw(run), expected_default, on="cpu")


@check()
def wrong_device(run: Run) -> None:
    with run.expect_error("a device op with a CPU generator", RuntimeError, "(?i)generator"):
        _draw(run, torch.Generator())
    generator = torch.Generator(run.device)
    with run.expect_error("a CPU op with a device generator", RuntimeError, "(?i)generator"):
        torch.rand(2, generator=generator)


@check()
def fork_rng(run: Run) -> None:
    device_function(run, "get_rng_state")
    with torch.random.fork_rng([run.device.index], device_type=run.device.type):
        inside = _draw(run)
    expect_same(run, "the draw after fork_rng", _draw(run), inside, on="cpu")


@check(accelerator_only=False, needs=[torch.float32, torch.bool])
def checkpoint_replays_dropout(run: Run) -> None:
    ones = torch.ones(256, device=run.device, requires_grad=True)
    dropped = checkpoint(F.dropout, ones, use_reentrant=False)
    (gradient,) = torch.autograd.grad(dropped.sum(), ones)
    expect_same(run, "the gradient, which is the mask", gradient, dropped.detach().cpu())


@check([torch.float32, torch.float16, torch.bfloat16], accelerator_only=False)
def draws_stay_in_range(run: Run, dtype: torch.dtype) -> None:
    """A rare value at an excluded end becomes an infinity in a logarithm, or a forbidden token."""
    x = torch.empty(1 << 22, dtype=dtype, device=run.device)
    low, high = x.uniform_(0, 4).cpu().aminmax()
    run.expect(bool(low >= 0 and high < 4), f"uniform_(0, 4) gives values from {low} to {high}")
    run.expect(
        bool(x.normal_().cpu().isfinite().all()), "normal_() gives a value that is not finite"
    )
    low, high = x.exponential_().cpu().aminmax()
    is_positive = low > 0 or (low == 0 and dtype == torch.float16)  # It may underflow there.
    run.expect(bool(is_positive and high.isfinite()), f"exponential_() gives {low} to {high}")
