import os

import pytest
import torch

# The runtime's tests need queues and kernels, which a port's own driver may not have yet.
os.environ.setdefault("MYDEV_DRIVER", "host")
os.environ.setdefault("MYDEV_HOST_MATMUL", "driver")  # By default that depends on the processor.

import torch_mydev
from torch_mydev._backend import build

torch_mydev.activate()
build.everything()  # Or a test's process might report a driver's build.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, the tests that share the device's state keep one process and one order."""
    for item in items:
        is_core = item.path.parent.name in ("autograd", "bridge", "ops", "runtime", "toolkit")
        group = "core" if is_core else f"{item.path.parent.name}.{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _leaves_no_queued_failure():
    yield
    for device in range(torch.mydev.device_count()):
        torch.mydev.synchronize(device)


@pytest.fixture(params=[False, True], ids=["calling thread", "autograd thread"])
def backward_thread(request):
    with torch.autograd.set_multithreading_enabled(request.param):
        yield
