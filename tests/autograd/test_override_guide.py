"""The table of docs/overrides.md: what each choice of keys does to a composite op."""

import itertools
import warnings

import pytest
import torch

from support import assert_matches

NAMESPACES = (f"guide{i}" for i in itertools.count())


class Cube:
    """A composite op, with a kernel that autograd can't see into, as it can't into a driver's."""

    def __init__(self):
        self.library = torch.library.Library(next(NAMESPACES), "DEF")
        self.library.define("cube(Tensor x) -> Tensor")
        self.library.impl("cube", lambda x: x * x * x, "CompositeImplicitAutograd")
        self.op = getattr(torch.ops, self.library.ns).cube
        self.kernel_calls = 0

    def kernel(self, x):
        self.kernel_calls += 1
        return x.detach().pow(3)

    def function(self, x):
        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return self.kernel(x)

            @staticmethod
            def backward(ctx, grad):
                return 3 * ctx.saved_tensors[0].square() * grad

        return Function.apply(x)


@pytest.fixture
def cube():
    cube = Cube()
    yield cube
    cube.library._destroy()


@pytest.fixture
def x():
    return torch.tensor([2.0], device="mydev", requires_grad=True)


def test_only_the_backend_key_warns_and_gives_no_gradient(cube, x):
    cube.library.impl("cube", cube.kernel, "PrivateUse1")
    with pytest.warns(UserWarning, match="an autograd kernel was not registered"):
        cube.op(x).backward()
    assert x.grad is None


@pytest.mark.parametrize("keys", [["AutogradPrivateUse1"], ["AutogradPrivateUse1", "PrivateUse1"]])
def test_plain_kernel_under_the_autograd_key_silently_cuts_the_graph(cube, x, keys):
    for key in keys:
        cube.library.impl("cube", cube.kernel, key)
    with pytest.raises(RuntimeError, match="does not require grad"):
        cube.op(x).backward()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (cube.op(x) + x).backward()
    assert x.grad.item() == 1  # The right value is 13.


def test_only_a_function_is_skipped_by_inference_mode(cube, x):
    cube.library.impl("cube", cube.function, "AutogradPrivateUse1")
    with torch.inference_mode():
        assert cube.op(x).item() == 8
    assert cube.kernel_calls == 0


def test_both_keys_work_but_torch_func_needs_the_decomposition(cube, x):
    cube.library.impl("cube", cube.kernel, "PrivateUse1")
    cube.library.impl("cube", cube.function, "AutogradPrivateUse1")
    cube.op(x).backward()
    assert_matches(x.grad, torch.tensor([12.0]))
    with torch.inference_mode():
        cube.op(x)
    assert cube.kernel_calls == 2
    with pytest.raises(RuntimeError, match="functorch transforms"):
        torch.func.grad(lambda x: cube.op(x).sum())(x)
