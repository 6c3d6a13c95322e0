import copy

import pytest
import torch

from support import assert_matches, assert_same_as_cpu


def test_resize_keeps_values_and_views_follow():
    x = torch.arange(4.0, device="mydev")
    view = x[1:3]
    x.resize_(100, 100)
    x.view(-1)[1] = 7
    assert view.tolist() == [7, 2]
    assert x.resize_(1, 2, 2, 1, memory_format=torch.channels_last).stride() == (4, 1, 2, 2)


def test_failed_resize_leaves_the_tensor_alone():
    x = torch.arange(3.0, device="mydev")
    with pytest.raises(torch.OutOfMemoryError):
        x.resize_(2**50)
    with pytest.raises(RuntimeError, match="negative"):
        x.resize_(-1)
    assert x.tolist() == [0, 1, 2]


def test_set_shares_memory():
    x = torch.arange(6.0, device="mydev:1")
    y = torch.empty(0, device="mydev:1").set_(x.untyped_storage(), 1, (2, 2), (1, 2))
    x.mul_(2)
    assert y.tolist() == [[2, 6], [4, 8]]
    assert y.set_(x).is_set_to(x)
    assert (y.set_().shape, y.device) == ((0,), x.device)
    with pytest.raises(RuntimeError, match="different device"):
        y.set_(torch.ones(2).untyped_storage())


@pytest.mark.parametrize("use", [lambda x: x + 1, lambda x: x.cpu(), torch.clone, torch.zero_])
def test_using_a_freed_storage_raises(use):
    x = torch.ones(1000, device="mydev")
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        use(x)
    x.untyped_storage().resize_(4000)
    assert x.fill_(2).sum().item() == 2000


@pytest.mark.parametrize(
    "write", [lambda t: t.add_(t), lambda t: t.fill_(2), lambda t: t.copy_(t * 2)]
)
def test_lazy_clone_is_a_copy(write):
    x = torch.ones(3, device="mydev")
    y = x._lazy_clone()
    assert (write(y).tolist(), x.tolist()) == ([2] * 3, [1] * 3)
    assert write(x).tolist() == [2] * 3


def test_deterministic_mode_fills_empty_tensors():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(3, device="mydev").resize_(5).isnan().all()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
)
@pytest.mark.parametrize("size", [1, 37, 1_500_001])
def test_fill_touches_only_its_view(dtype, size):
    def fill(x):
        x[1:-1].fill_(3)
        x[2:-2:2].zero_()
        return x

    assert_same_as_cpu(fill, torch.zeros(size + 2, dtype=dtype))


def test_fill_that_overflows_raises():
    with pytest.raises(RuntimeError, match="overflow"):
        torch.empty(2, dtype=torch.int8, device="mydev").fill_(300)


def test_factories_follow_the_current_device():
    with torch.mydev.device(1):
        made = [torch.eye(2, device="mydev"), torch.tril_indices(2, 2, device="mydev")]
        made += [torch.tensor([1.0], device="mydev"), torch.ones(1).mydev()]
    assert {t.device for t in made} == {torch.device("mydev:1")}
    assert torch.ones(1, device="mydev").device.index == 0


def test_device_out_of_range_raises():
    with pytest.raises(RuntimeError, match="invalid device ordinal 2; the devices are 0 to 1"):
        torch.ones(1, device="mydev:2")


@pytest.mark.parametrize("move", [lambda m: m.to("mydev"), lambda m: m.mydev()])
def test_moving_a_module_keeps_tied_weights_and_its_optimizer(move):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    reference = copy.deepcopy(model)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, reference)]
    move(model)
    assert model[0].weight is model[1].weight
    for m, optimizer in zip((model, reference), optimizers, strict=True):
        m(torch.arange(5, device=m[0].weight.device)).square().sum().backward()
        optimizer.step()
    assert_matches(model[0].weight, reference[0].weight)
    assert model.cpu()[0].weight is model[1].weight
    assert model[0].weight.grad.is_cpu
