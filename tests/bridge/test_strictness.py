"""The device refuses what CUDA refuses, and allows what it allows."""

import signal

import pytest
import torch
import torch.nn.functional as F

from support import assert_matches, run_python

MIXES = {
    "add": torch.add,
    "add_": torch.Tensor.add_,
    "atan2": torch.atan2,
    "mm": torch.mm,
    "dot": lambda a, b: torch.dot(a[0], b[0]),
    "cat": lambda a, b: torch.cat([a, b]),
    "stack of scalars": lambda a, b: torch.stack([a[0, 0], b[0, 0]]),
    "out": lambda a, b: torch.sin(a, out=b),
    "where": lambda a, b: torch.where(a > 0, b, 0),
    "linear": F.linear,
    "conv": lambda a, b: F.conv1d(a[None], b[None]),
    "embedding": lambda a, b: F.embedding(a.long(), b),
    "index_select": lambda a, b: a.index_select(0, b[0].long()),
    "index_select by a scalar": lambda a, b: a.index_select(0, b[0, 0].long()),
    "index_put": lambda a, b: a.index_put_((a[0].long(),), b),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, 1),
    "foreach": lambda a, b: torch._foreach_add([a], [b]),
    "equal": torch.equal,
}


@pytest.mark.parametrize("op", MIXES)
@pytest.mark.parametrize("devices", [("mydev", "cpu"), ("cpu", "mydev"), ("mydev:0", "mydev:1")])
def test_mixing_devices_raises(op, devices):
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        MIXES[op](*(torch.ones(2, 2, device=device) for device in devices))


def test_message_names_the_op_devices_and_arguments():
    with pytest.raises(RuntimeError, match=r"aten::mm: .* mydev:0 and cpu! .*'self' and 'mat2'"):
        torch.ones(2, 2, device="mydev") @ torch.ones(2, 2)


def test_cpu_scalar_is_allowed_as_an_input():
    x, two = torch.ones(2, device="mydev:1"), torch.tensor(2.0)
    for result in (x * two, two * x, x.clone().mul_(two), x.clone().fill_(two), torch.max(two, x)):
        assert result.device == x.device
        assert_matches(result, torch.full((2,), 2.0))


def test_other_scalars_are_not():
    scalar = torch.tensor(1.0, device="mydev")
    for a, b in [(torch.ones(2), scalar), (torch.ones(2, device="mydev:1"), scalar)]:
        with pytest.raises(RuntimeError, match="same device"):
            a + b
    with pytest.raises(RuntimeError, match="same device"):
        torch.tensor(1.0).add_(scalar)


def test_fill_takes_its_value_from_any_device():
    assert torch.zeros(2).fill_(torch.tensor(3.0, device="mydev")).tolist() == [3, 3]


def test_cpu_indices_are_allowed():
    x = torch.arange(4.0, device="mydev", requires_grad=True)
    y = x[torch.tensor([3, 3, 0])]
    y[torch.tensor([False, False, True])] = 9
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([3, 3, 9], [0, 0, 0, 2])


def test_device_indices_into_a_cpu_tensor_raise():
    with pytest.raises(RuntimeError, match="indices should be either on cpu or on the same device"):
        torch.ones(3)[torch.tensor([0, 1], device="mydev")]


def test_numpy_raises():
    with pytest.raises(TypeError, match="can't convert mydev:0 device type tensor to numpy"):
        torch.ones(2, device="mydev").numpy()


@pytest.mark.parametrize(("device", "other"), [("mydev", "cpu"), ("cpu", "mydev")])
@pytest.mark.parametrize("draw", [torch.rand, torch.randn, torch.randperm])
def test_generator_of_the_wrong_device_raises(device, other, draw):
    with pytest.raises(RuntimeError, match=f"Expected a '{device}' device type for generator"):
        draw(3, device=device, generator=torch.Generator(other))


def test_host_code_that_reads_a_device_pointer_faults():
    code = """
        import ctypes, resource, torch, torch_mydev
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        x = torch.ones(4, device="mydev")
        print(x[1:].data_ptr() - x.data_ptr(), flush=True)
        ctypes.string_at(x.data_ptr(), 4)
    """
    result = run_python(code, check=False)
    assert (result.stdout, result.returncode) == ("4\n", -signal.SIGSEGV)
