import struct

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

DRAWS = {
    "rand": lambda: torch.rand(64, device="mydev"),
    "randn": lambda: torch.randn(64, device="mydev"),
    "randint": lambda: torch.randint(1000, (64,), device="mydev"),
    "randperm": lambda: torch.randperm(64, device="mydev"),
    "multinomial": lambda: torch.ones(64, device="mydev").multinomial(32),
    "poisson": lambda: torch.poisson(torch.full((64,), 9.0, device="mydev")),
    "dropout": lambda: F.dropout(torch.ones(64, device="mydev")),
    "attention": lambda: F.scaled_dot_product_attention(
        *[torch.eye(8, device="mydev")[None, None]] * 3, dropout_p=0.5
    ),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_follow_the_seed_and_leave_the_cpu_alone(name):
    draw, cpu_state = DRAWS[name], torch.get_rng_state()
    first, second = draw(), draw()
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    torch.rand(5), torch.rand(5, device="mydev:1")
    assert torch.equal(draw(), first)
    # Seeds that differ only above bit 32.
    torch.manual_seed(2**40)
    assert not torch.equal(draw(), first)


def test_state_is_seed_then_offset():
    generator = torch.Generator("mydev").manual_seed(7)
    torch.rand(1000, device="mydev", generator=generator)
    assert struct.unpack("QQ", bytes(generator.get_state().tolist())) == (7, 4)
    expected = torch.rand(3, device="mydev", generator=generator.clone_state())
    torch.mydev.set_rng_state(generator.get_state())
    assert torch.equal(torch.rand(3, device="mydev"), expected)


def test_bad_state_raises_and_changes_nothing():
    before = torch.mydev.get_rng_state()
    with pytest.raises(RuntimeError, match="has 16 bytes, but this has 5056"):
        torch.mydev.set_rng_state(torch.get_rng_state())
    with pytest.raises(RuntimeError, match="multiple of 4"):
        torch.mydev.set_rng_state(torch.ones(16, dtype=torch.uint8))
    assert torch.equal(torch.mydev.get_rng_state(), before)


def test_successive_ops_are_independent():
    draws = torch.stack([torch.rand(4, device="mydev") for _ in range(5000)]).cpu()
    # Each bound is five standard errors.
    assert draws.mean(0).sub(0.5).abs().max() < 5 * (1 / 12 / 5000) ** 0.5
    correlation = torch.corrcoef(torch.cat([draws[1:], draws[:-1]], dim=1).T) - torch.eye(8)
    assert correlation.abs().max() < 5 / 5000**0.5


def test_fork_rng_restores_every_device():
    before = [torch.mydev.get_rng_state(i) for i in range(2)]
    with torch.random.fork_rng(devices=[0, 1], device_type="mydev"):
        torch.rand(1, device="mydev:0"), torch.rand(1, device="mydev:1")
    assert all(torch.equal(torch.mydev.get_rng_state(i), before[i]) for i in range(2))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("device", ["mydev:0", "mydev:1"])
def test_checkpoint_replays_dropout(reentrant, device):
    x = torch.ones(200, device=device, requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)
