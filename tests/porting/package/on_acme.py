"""test_package.py runs these beside a package with this folder's kernels."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch_acme.kernels import calls

import torch_mydev


@pytest.fixture(autouse=True)
def _counted_from_zero():
    calls.clear()


@pytest.mark.parametrize(
    ("op", "call"),
    [
        ("gelu", F.gelu),
        ("gelu", lambda x: F.gelu(x[::2], approximate="tanh")),
        ("clamp_", lambda x: x.clamp_(max=0.5)),
        ("clamp_", lambda x: x.clamp_(-1, 1)),
        ("roll", lambda x: x.roll(2, 0)),
        ("cat", lambda x: torch.cat([x, x[:2], x[3:]])),
        ("cosh.out", lambda x: torch.cosh(x, out=x.new_empty(0))),
    ],
)
def test_a_kernel_in_c_takes_the_op_that_it_is_named_for(op, call):
    x = torch.linspace(-2, 2, 7)
    on_device = x.acme()
    with torch_mydev.census() as census:
        result = call(on_device)
    assert [(row.op, row.path) for row in census.rows] == [(f"aten::{op}", "native")]
    torch.testing.assert_close(result.cpu(), call(x))


def test_it_leaves_other_dtypes_and_bad_calls_to_torch():
    x = torch.linspace(-2, 2, 7, dtype=torch.float64)
    torch.testing.assert_close(F.gelu(x.acme()).cpu(), F.gelu(x))
    with pytest.raises(RuntimeError, match="approximate argument must be"):
        F.gelu(x.float().acme(), approximate="roughly")
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([x.float().acme(), x.float()])


def test_a_random_kernel_follows_the_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return [torch.empty(2, device="acme").exponential_(2).tolist() for _ in range(2)]

    first, second = draw(1)
    assert first[0] == first[1] != second[0]
    assert draw(1) == [first, second] != draw(2)


@pytest.mark.parametrize(("shape", "last"), [((2, 3), "aten::mul.Tensor"), ((6,), "aten::relu")])
def test_a_kernel_in_python_comes_first_and_may_decline(shape, last):
    x = torch.randn(shape)
    with torch_mydev.census() as census:
        assert torch.equal(x.acme().relu().cpu(), x.relu())
    assert calls["relu"] == 1
    assert last in [row.op for row in census.rows]


def test_results_must_fit_the_schema():
    x = torch.randn(2, 3)
    assert torch.equal(x.acme().aminmax(dim=1).max.cpu(), x.amax(1))
    with pytest.raises(
        TypeError, match="a kernel returned a Tensor that does not fit aten::aminmax"
    ):
        x.acme().aminmax()


def test_a_result_is_on_the_device_and_no_view():
    x = torch.ones(1, 1, device="acme")
    for given, words in ((x[0, 0], "returned None"), (x[0], "a tensor on the CPU")):
        with pytest.raises(TypeError, match=words):
            given.atan()
    assert x.atan().data_ptr() != x.data_ptr()


def test_a_kernel_in_c_gets_no_mixed_floats_and_no_overlap():
    x = torch.ones(3, device="acme")
    assert torch.cat([x, x.half() * 2]).tolist() == [1, 1, 1, 2, 2, 2]
    with pytest.raises(RuntimeError, match="single memory location"):
        x[:1].expand(3).clamp_(max=0)


def test_a_pointwise_kernel_serves_a_composite_op_that_needs_no_gradient():
    x = torch.tensor([-1.0, 7.0], device="acme")
    with torch_mydev.census() as census:
        y = F.relu6(x)
    assert ([row.op for row in census.rows], y.tolist()) == (["aten::relu6"], [0, 6])
    assert F.relu6(x.requires_grad_()).requires_grad


def test_a_composite_op_has_its_backward_and_keeps_every_mode():
    x = torch.randn(3, dtype=torch.float64, device="acme", requires_grad=True)
    torch.autograd.gradcheck(torch.square, x, check_forward_ad=True)
    assert calls["square"] and calls["square backward"]
    torch.autograd.gradgradcheck(torch.square, x)


def test_one_with_no_backward_serves_the_calls_that_need_none():
    a, b = torch.randn(2, 2, device="acme"), torch.randn(2, 2, device="acme")
    assert torch.equal(torch.linalg.multi_dot([a, b]), a @ b)
    torch.linalg.multi_dot([a, b.requires_grad_()]).sum().backward()
    assert calls["multi_dot"] == 1
    torch.testing.assert_close(b.grad, a.T @ torch.ones_like(a))


def test_the_name_is_in_messages_and_checkpoints():
    x, file = torch.ones(2).acme(1), io.BytesIO()
    assert repr(x) == "tensor([1., 1.], device='acme:1')"
    assert x.is_acme and torch.acme.get_device_name(1) == "acme 1"
    assert not hasattr(torch, "mydev")
    for call in (lambda: x + x.cpu(), lambda: x.to("acme:9"), lambda: x.new_empty(1 << 50)):
        with pytest.raises(RuntimeError, match="acme") as caught:
            call()
        assert "mydev" not in str(caught.value)
    torch.save(x, file)
    assert b"acme:1" in file.getvalue() and b"mydev" not in file.getvalue()
