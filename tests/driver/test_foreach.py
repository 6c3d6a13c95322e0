import pytest
import torch

from support import SUMMED_IN_FLOAT32, assert_matches, launches, to_device

SHAPES = [(), (3,), (70, 1000), (2, 5, 3, 3), (33,)]
SIZE = 1 << 16
NUMBERS = [0.5, -2, 3.25, 1e-3, 7]
CALLS = [
    ("add", 1, [0.3], {}),
    ("add", 1, [NUMBERS], {}),
    ("add", 2, [], {"alpha": -0.3}),
    ("mul", 1, [0.3], {}),
    ("mul", 1, [NUMBERS], {}),
    ("div", 1, [3], {}),
    ("div", 1, [NUMBERS], {}),
    ("sqrt", 1, [], {}),
    ("lerp", 2, [0.1], {}),
    ("lerp", 2, [1.0], {}),
    ("addcmul", 3, [0.3], {}),
    ("addcmul", 3, [NUMBERS], {}),
    ("addcdiv", 3, [], {}),
    ("addcdiv", 3, [NUMBERS], {}),
]


def tensors(dtype):
    made = [(torch.rand(shape) + 1).to(dtype) for shape in SHAPES]
    return [x.to(memory_format=torch.channels_last) if x.dim() == 4 else x for x in made]


@pytest.mark.parametrize("dtype", SUMMED_IN_FLOAT32)
@pytest.mark.parametrize(("name", "count", "numbers", "options"), CALLS)
def test_each_is_one_launch(name, count, numbers, options, dtype):
    lists = [tensors(dtype) for _ in range(count)]
    wide = [[x.double() for x in one] for one in lists]
    expected = [x.to(dtype) for x in getattr(torch, f"_foreach_{name}")(*wide, *numbers, **options)]
    moved = [list(map(to_device, one)) for one in lists]
    versions = [x._version for x in moved[0]]
    with launches() as names:
        results = getattr(torch, f"_foreach_{name}")(*moved, *numbers, **options)
        getattr(torch, f"_foreach_{name}_")(*moved, *numbers, **options)
    assert len(names) == 2
    assert_matches([list(results), moved[0]], [expected] * 2, check_stride=True)
    assert [x._version - 1 for x in moved[0]] == versions


@pytest.mark.parametrize(
    "lists",
    [
        lambda x, y: ([x, x], [y, y]),
        lambda x, y: ([x, y], [y, x]),
        lambda x, y: ([x[:200], x[100:]], [y[:200], y[100:]]),
        lambda x, y: ([x, y], [x, y]),
        lambda x, y: ([x], [y.T]),
        lambda x, y: ([x], [y[0]]),
        lambda x, y: ([x[::2], x[:0]], [y[::2], y[:0]]),
        lambda x, y: ([x, y.double()], [y.half(), x]),
        lambda x, y: ([x, y.cpu().clone()], [y, x.cpu()]),
    ],
)
def test_lists_that_overlap_or_differ_go_one_tensor_at_a_time(lists):
    expected = torch.randn(2, 300, 300)
    actual = expected.mydev()
    for pair in (expected, actual):
        torch._foreach_add_(*lists(*pair), alpha=2)
    assert_matches(actual, expected)


def test_wrong_lists_get_torchs_errors():
    x = torch.ones(3).mydev()
    with pytest.raises(RuntimeError, match="same number of tensors"):
        torch._foreach_add_([x], [x, x])
    with pytest.raises(RuntimeError, match="same device"):
        torch._foreach_add_([x], [x.cpu()])


def test_adamw_launches_as_much_for_many_parameters_as_for_one():
    def count(size):
        parameters = [torch.ones(3, device="mydev", requires_grad=True) for _ in range(size)]
        sum(parameters).sum().backward()
        optimizer = torch.optim.AdamW(parameters)
        optimizer.step()
        with launches() as names:
            optimizer.step()
        return len(names)

    assert count(9) == count(1)


@pytest.mark.parametrize("shift", [0, 1, 600, SIZE])
def test_calls_that_wait_together_keep_their_order(shift):
    """Each reads what the one before it wrote, shifted."""

    def run(x, y):
        torch._foreach_mul_([x[:SIZE], y[:3]], 2)
        torch._foreach_add_([y[3 : 3 + SIZE], x[-3:]], [x[shift : shift + SIZE], y[:3]])
        torch._foreach_add_([y[:5]], 1)
        return x, y

    expected = torch.randn(2, 2 * SIZE + 3)
    actual = expected.mydev()
    torch.mydev._sleep(20_000_000)
    assert_matches(run(*actual), run(*expected), rtol=0, atol=0)
