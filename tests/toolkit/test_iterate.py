import collections
import ctypes
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from support import run_python
from support.memory import peak_bytes
from torch_mydev.autograd import iterate, save_policy


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.exp_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.mark_dirty(x.square_())
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def loop(step, x, n):
    for _ in range(n):
        x = step(x)
    return x


def leaf(*shape, device, scale=1.0):
    return (torch.rand(shape, dtype=torch.float64) * scale).to(device).requires_grad_()


def assert_same_gradients(actual, expected, sources):
    assert_close(actual, expected)
    assert_close(
        torch.autograd.grad(actual.sin().sum(), sources),
        torch.autograd.grad(expected.sin().sum(), sources),
    )


@pytest.mark.parametrize(
    ("step", "reference", "saved"),
    [
        (lambda x: Exp.apply(x.neg_()), lambda x: (-x).exp(), "output"),
        (
            lambda x: Exp.apply(x).mul_(0.2).sigmoid_(),
            lambda x: (x.exp() * 0.2).sigmoid(),
            "output",
        ),
        (Square.apply, torch.square, "input"),
        (
            lambda x: Square.apply(Square.apply(x.mul_(0.5)) + 0.5),
            lambda x: (x**2 / 4 + 0.5) ** 2,
            "input",
        ),
        (
            lambda x: Square.apply(x).cos_().exp_().div_(3),
            lambda x: x.square().cos().exp() / 3,
            "input",
        ),
        (lambda x: Square.apply(x).cos(), lambda x: x.square().cos(), "input"),
    ],
)
@pytest.mark.parametrize("checkpoints", [None, 1, 2, 50])
def test_in_place_steps_give_the_out_of_place_gradient(device, step, reference, saved, checkpoints):
    x = (1 - torch.rand(4, dtype=torch.float64) / 100).to(device).requires_grad_()
    before = x.detach().clone()
    result = iterate(step, x, 7, checkpoints=checkpoints, saved=saved)
    assert_same_gradients(result, loop(reference, x, 7), x)
    assert torch.equal(x, before)


@pytest.mark.parametrize("n", [0, 1, 2, 23])
def test_parameters_are_real_inputs(device, n):
    x, theta, hooked = (
        torch.rand(2, 3, dtype=torch.float64, device=device),
        leaf(3, 3, device=device),
        [],
    )
    theta.register_hook(hooked.append)
    weight = theta.exp() / 4

    def step(x):
        return (x @ weight + theta[0]).tanh()

    actual, expected = iterate(step, x, n), loop(step, x, n)
    assert_close(actual, expected)
    if n:
        grads = [
            torch.autograd.grad(y.sum(), [weight, theta], retain_graph=True)
            for y in (actual, actual, expected)
        ]
        assert_close(grads[:2], [grads[2]] * 2)
        assert len(hooked) == 3


def test_gradcheck_to_second_order(device):
    def run(x, w):
        return iterate(lambda x: (x * w).sin_(), x, 5, checkpoints=2)

    inputs = leaf(3, device=device), leaf(3, device=device)
    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs)
    assert torch.autograd.gradcheck(lambda *t: checkpoint(run, *t, use_reentrant=False), inputs)


State = collections.namedtuple("State", "position velocity count")


def leapfrog(state, k):
    velocity = state.velocity.sub_(0.1 * (k * state.position).sin())
    return State(state.position + 0.1 * velocity, velocity, state.count + 1)


def leapfrog_back(state, k):
    position = state.position.sub_(0.1 * state.velocity)
    return State(position, state.velocity + 0.1 * (k * position).sin(), state.count - 1)


@pytest.mark.parametrize("use_inverse", [False, True])
def test_tuple_state(device, use_inverse):
    x, k = leaf(3, device=device), leaf(3, device=device)
    start = State(x, torch.zeros_like(x), torch.tensor(0))
    inverse = functools.partial(leapfrog_back, k=k) if use_inverse else None
    result = iterate(lambda s: leapfrog(s, k), start, 40, inverse=inverse)
    expected = loop(lambda s: leapfrog(s._replace(velocity=s.velocity.clone()), k), start, 40)
    assert result.count == 40
    assert_same_gradients(result.position, expected.position, [x, k])


@pytest.mark.parametrize("use_inverse", [False, True])
def test_random_numbers_are_replayed(device, use_inverse):
    def factor(x):
        return torch.rand_like(x) + 0.5 + torch.rand(())

    x, results = leaf(50, device=device), []
    inverse = (lambda x: x / factor(x)) if use_inverse else None
    for run in (functools.partial(iterate, inverse=inverse), loop):
        torch.manual_seed(1)
        y = run(lambda x: x * factor(x), x, 12)
        results.append((y, torch.autograd.grad(y.sum(), x), torch.rand_like(x)))
    assert_close(*results)


def test_autocast_is_replayed(device):
    layer, x, grads = torch.nn.Linear(8, 8).to(device), torch.randn(4, 8, device=device), []
    for run in (iterate, loop):
        torch.manual_seed(1)
        with torch.autocast(device, torch.bfloat16):
            y = run(lambda x: F.dropout(layer(x), 0.1).softmax(1), x, 6)
        grads.append(torch.autograd.grad(y[:, 0].sum(), layer.weight))
    assert_close(*grads, rtol=0, atol=0)


@functools.cache
def fewest_advances(steps, checkpoints):
    if steps == 1 or checkpoints == 1:
        return steps * (steps - 1) // 2
    return min(
        m + fewest_advances(m, checkpoints) + fewest_advances(steps - m, checkpoints - 1)
        for m in range(1, steps)
    )


@pytest.mark.parametrize("checkpoints", [1, 2, 3, 8])
@pytest.mark.parametrize("n", [1, 2, 3, 10, 11, 37, 100])
def test_schedule_is_optimal(n, checkpoints):
    calls = []
    x = torch.ones(1, requires_grad=True)
    iterate(lambda x: (calls.append(1), x.sin())[1], x, n, checkpoints=checkpoints).backward()
    # Each step is recorded once, and forward also takes the last step, for the result.
    assert len(calls) <= fewest_advances(n, checkpoints) + n + 1
    assert (n, checkpoints) != (100, 8) or len(calls) <= 350


def test_memory():
    x = torch.rand(2**16, device="mydev", requires_grad=True)

    def states(n, **options):
        return peak_bytes(lambda: iterate(torch.asinh, x, n, **options).sum().backward()) / x.nbytes

    assert states(100, checkpoints=8) <= 16
    assert states(1024) - states(32) <= 6
    assert states(400, inverse=torch.sinh) <= states(10, inverse=torch.sinh) + 0.1


def test_wrong_inverse_is_reported(device):
    y = iterate(torch.asinh, leaf(3, device=device), 5, inverse=lambda x: x.sinh() * 1.01)
    with pytest.raises(RuntimeError, match="inverse did not get back to x"):
        y.sum().backward()


def test_wrong_inverse_is_reported_where_a_float16_norm_would_overflow(device):
    x = torch.full((100,), 10_000, dtype=torch.float16, device=device, requires_grad=True)
    w = torch.ones_like(x, requires_grad=True)
    iterate(lambda x: x * w, x, 3, inverse=lambda x: x / w).sum().backward()
    y = iterate(lambda x: x * w, x, 3, inverse=lambda x: x / 2)
    with pytest.raises(RuntimeError, match="inverse did not get back to x"):
        y.sum().backward()


def test_what_would_give_a_wrong_gradient_raises():
    x, w = torch.rand(3), torch.rand(3, requires_grad=True)
    y = iterate(lambda x: x * w, x, 3)
    x.add_(1)
    with pytest.raises(RuntimeError, match="x was modified"):
        y.sum().backward()

    y = iterate(lambda x: x * w, x, 3)
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()

    y = iterate(lambda x: (x * w).exp().add_(1), x, 3)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()

    steps = iter([torch.sin, torch.neg])
    with pytest.raises(RuntimeError, match="when it ran again"):
        iterate(lambda x: next(steps)(x), w, 1).sum().backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_autograd(mode):
    with mode():
        x = torch.ones(1)
        assert (iterate(lambda x: x.add_(1), x, 3).item(), x.item()) == (4, 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": 1}, "step must be a function"),
        ({"step": lambda x: None}, "step must return 1 tensor"),
        ({"x": [1.0]}, "the state must be a tensor"),
        ({"n": -1}, "n must be"),
        ({"n": 1.5}, "n must be"),
        ({"checkpoints": 0}, "checkpoints must be"),
        ({"checkpoints": 2, "inverse": torch.neg}, "not both"),
        ({"saved": "both"}, "saved must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        iterate(**{"step": torch.neg, "x": torch.ones(1), "n": 2} | change)


def test_changing_a_captured_tensor_raises():
    x, c = leaf(2, device="cpu"), torch.tensor(0.5)
    y = iterate(lambda x: (x + c).tanh(), x, 4)
    c.fill_(3)
    with pytest.raises(RuntimeError, match="a tensor that step uses was modified"):
        y.sum().backward()


@pytest.mark.filterwarnings("error")
def test_own_generator_and_batch_norm(device):
    x, generator, grads = leaf(4, 2, device=device), torch.Generator(device), []
    norm = torch.nn.BatchNorm1d(2).to(device, torch.float64)
    for run in (iterate, loop):
        generator.manual_seed(3)
        y = run(lambda x: norm(x * torch.rand(4, 2, device=device, generator=generator)), x, 9)
        grads.append((torch.autograd.grad(y[0, 0], x), generator.get_state()))
    assert_close(*grads)


def test_step_may_call_autograd(device):
    def descend(x):
        return x - 0.1 * torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]

    x = leaf(3, device=device)
    assert_same_gradients(iterate(descend, x, 9, checkpoints=2), loop(descend, x, 9), x)


def test_wrong_inverse_is_reported_when_backward_skips_the_first_step():
    w, start = torch.tensor([1.1], requires_grad=True), (torch.ones(1), torch.ones(1))
    y = iterate(lambda t: (t[1], t[0] * w), start, 4, inverse=lambda t: (t[0] * 7, t[1] * 7))
    with pytest.raises(RuntimeError, match="inverse did not get back"):
        y[1].backward()


def test_old_value_is_given_or_refused_never_wrong():
    def under_policy(x):
        with save_policy({"gelu": None}):
            return Square.apply(x)

    x = leaf(2, device="cpu")
    assert_same_gradients(iterate(under_policy, x, 2, saved="input"), x**4, x)
    y = iterate(
        lambda x: checkpoint(lambda t: Square.apply(t * 1), x, use_reentrant=False),
        x,
        2,
        saved="input",
    )
    with pytest.raises(RuntimeError, match="other saved-tensor hooks"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(iterate(Square.apply, x, 2, saved="input").sum(), x, create_graph=True)


def test_ddp_sees_each_gradient_once(tmp_path):
    code = """
        import torch
        import torch.distributed as dist
        from torch_mydev.autograd import iterate

        class Model(torch.nn.Linear):
            def forward(self, x):
                return iterate(lambda x: torch.nn.Linear.forward(self, x).tanh(), x, 10)

        dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
        model, x = torch.nn.parallel.DistributedDataParallel(Model(3, 3)), torch.randn(2, 3)
        y = x
        for _ in range(10):
            y = torch.nn.Linear.forward(model.module, y).tanh()
        (expected,) = torch.autograd.grad(y.sum(), model.module.weight)
        for step in (1, 2):
            model(x).sum().backward()
            torch.testing.assert_close(model.module.weight.grad, step * expected)
        dist.destroy_process_group()
    """
    run_python(code, cwd=tmp_path, MYDEV_ACTIVATE=0, GLOO_SOCKET_IFNAME="lo")


def _square_(ctx, x):
    x.square_()
    ctx.mark_dirty(x)
    ctx.save_for_backward(x)
    return x


def _through_a_list(ctx, *xs):
    xs = list(xs)
    return _square_(ctx, xs[0])


def _saves_a_view(ctx, x):
    ctx.mark_dirty(x.square_())
    ctx.save_for_backward(x.view(1, -1))
    return x


def _only_marks(ctx, x):
    ctx.mark_dirty(x)
    ctx.save_for_backward(x)
    return x


def _writes_first(inner):
    return functools.wraps(inner)(lambda ctx, x: inner(ctx, x.square_()))


class _Callable:
    def __call__(self, ctx, x):
        return _square_(ctx, x)


@pytest.mark.parametrize(
    "forward",
    [
        _through_a_list,
        _saves_a_view,
        functools.partial(lambda power, ctx, x: _only_marks(ctx, x.pow_(power)), 2),
        _Callable(),
        _writes_first(_only_marks),
        torch.enable_grad()(lambda ctx, x: [x.detach().square_(), _only_marks(ctx, x)][1]),
    ],
)
def test_saved_input_whatever_form_forward_has(forward):
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0].view(-1) * grad

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    square = type("Square", (torch.autograd.Function,), methods)
    x = torch.tensor([1.1, 0.9], requires_grad=True)
    iterate(square.apply, x, 3, saved="input").sum().backward()
    torch.testing.assert_close(x.grad, 8 * x.detach() ** 7)


def _squared_by(write):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            write(x)
            return _only_marks(ctx, x)

        @staticmethod
        def backward(ctx, grad):
            return 2 * ctx.saved_tensors[0] * grad

    return Square.apply


def _square_unseen(x):
    """As a C++ binding does, it calls nothing that a mode of torch's could see."""
    with torch._C.DisableTorchFunction():
        ctypes.c_double.from_address(x.data_ptr()).value **= 2


def _reentrant(function):
    return functools.partial(checkpoint, function, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    "step",
    [
        _squared_by(torch.jit.CompilationUnit("def f(x):\n    return x.mul_(x)\n").f),
        _squared_by(_square_unseen),
        _reentrant(Square.apply),
        _reentrant(lambda x: Square.apply(x * 1)),
        _reentrant(lambda x: _reentrant(lambda x: Square.apply(x * 2))(x) / 4),
    ],
    ids=["TorchScript", "pointer", "checkpoint's input", "checkpoint", "nested checkpoints"],
)
def test_saved_input_whoever_writes(step):
    x, tracer = torch.tensor([1.1], dtype=torch.float64, requires_grad=True), sys.gettrace()
    iterate(step, x, 3, saved="input").sum().backward()
    assert_close(x.grad, 8 * x.detach() ** 7)
    assert sys.gettrace() is tracer


def test_saved_input_is_refused_where_the_old_value_is_out_of_reach():
    class Rerun(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, x):
            ctx.function = function
            ctx.save_for_backward(x)
            return function(x)

        @staticmethod
        def backward(ctx, grad):
            return None, torch.autograd.functional.vjp(ctx.function, ctx.saved_tensors[0], grad)[1]

    x = leaf(2, device="cpu")
    y = iterate(functools.partial(Rerun.apply, lambda x: Square.apply(x * 1)), x, 2, saved="input")
    with pytest.raises(RuntimeError, match="keeps a function to run again"):
        y.sum().backward()
    with pytest.raises(RuntimeError, match="does not work in forward mode"):
        torch.func.jvp(lambda x: iterate(Square.apply, x, 2, saved="input"), (x,), (x,))
