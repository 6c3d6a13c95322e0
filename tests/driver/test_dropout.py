import numpy as np
import pytest
import torch

from support import FLOATS, assert_matches, launches


def threefry(key, x, y):
    """Threefry-2x32-20, on arrays of uint32."""
    keys = [key & 0xFFFFFFFF, key >> 32]
    keys = np.array([*keys, keys[0] ^ keys[1] ^ 0x1BD11BDA], dtype=np.uint32)
    x, y = x + keys[0], y + keys[1]
    for turn in range(1, 6):
        for rotation in (13, 15, 26, 6) if turn % 2 else (17, 29, 16, 24):
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + keys[turn % 3], y + keys[(turn + 1) % 3] + turn
    return x, y


def test_the_mask_is_threefry_of_a_key_from_the_devices_generator():
    zero = np.zeros(1, dtype=np.uint32)
    assert [word.item() for word in threefry(0, zero, zero)] == [0x6B200159, 0x99BA4EFE]

    key = torch.empty((), dtype=torch.int64, device="mydev").random_().item()
    counters = np.arange(16 * 3200, dtype=np.uint32).reshape(-1, 16)
    bits = np.concatenate(threefry(key, counters, counters * 0), 1).ravel()[:100_003]
    torch.manual_seed(0)
    mask = torch.native_dropout(torch.ones(100_003, device="mydev"), 0.3, True)[1]
    assert_matches(mask, torch.from_numpy(bits >= int(0.3 * 2**32)))
    assert abs(mask.float().mean().item() - 0.7) < 0.01


LAYOUTS = {
    "contiguous": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 1),
    "with gaps": lambda x: x[:, ::2],
    "short": lambda x: x[0, 0, :3],
}


@pytest.mark.parametrize("p", [0, 0.25, 1])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_values_and_gradients_follow_the_mask(dtype, layout, p):
    x = LAYOUTS[layout](torch.randn(3, 5, 37, dtype=dtype, device="mydev")).requires_grad_()
    y, mask = torch.native_dropout(x, p, True)
    grad, scale = torch.randn_like(y), 0 if p == 1 else 1 / (1 - p)
    for actual, source in ((y, x), (torch.autograd.grad(y, x, grad)[0], grad)):
        assert_matches(actual, (source.cpu().double() * mask.cpu() * scale).to(dtype))
    assert p == 0.25 or mask.unique().tolist() == [p == 0]


def test_it_takes_the_drivers_kernels():
    x = torch.ones(64, device="mydev", requires_grad=True)
    with launches() as names:
        torch.autograd.grad(torch.dropout(x, 0.5, True), x, x)
    assert names == ["fill", "random key", "random_mask", "masked_scale", "masked_scale"]
