"""Holds the tables of docs/api.md to the code."""

import inspect
import re

import pytest
import torch
from torch import mydev

from support import ROOT
from support.torch_versions import CONTEXT_MANAGERS, LATER_CUDA_NAMES


def listed(heading):
    """The names in the first column of a section's table."""
    section = (ROOT / "docs/api.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?) \| (.+) \|$", section, re.MULTILINE)
    return [name for names, _ in cells for name in re.findall(r"`(\w+)`", names)]


CUDA = {*torch.cuda.__all__, "AcceleratorError", "OutOfMemoryError", "gds", "green_contexts"}
CUDA |= LATER_CUDA_NAMES


def test_every_name_of_torch_cuda_is_implemented_or_has_a_reason():
    present, absent, renamed = listed("As in torch.cuda"), listed("Absent"), listed("Renamed")
    assert sorted(present + absent + renamed) == sorted(CUDA)
    assert sorted(present + listed("Only here")) == mydev.__all__
    assert not any(hasattr(mydev, name) for name in absent + renamed)


def test_every_name_of_torch_accelerator_is_listed():
    assert sorted(listed("torch.accelerator")) == sorted(torch.accelerator.__all__)


@pytest.mark.parametrize("name", sorted(CUDA & set(mydev.__all__) & set(dir(torch.cuda))))
def test_functions_take_cudas_arguments(name):
    theirs, ours = getattr(torch.cuda, name), getattr(mydev, name)
    if not inspect.isfunction(theirs) and name not in CONTEXT_MANAGERS:
        assert (inspect.isclass(ours), inspect.ismodule(ours)) == (
            inspect.isclass(theirs),
            inspect.ismodule(theirs),
        )
    else:
        # Ours are those of the newest torch, which adds arguments at the end.
        expected = list(inspect.signature(theirs).parameters)
        assert list(inspect.signature(ours).parameters)[: len(expected)] == expected


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torch_accelerator_drives_the_device():
    accelerator = torch.accelerator
    assert (accelerator.is_available(), accelerator.device_count()) == (True, 2)
    assert torch.bfloat16 in accelerator.get_device_capability()["supported_dtypes"]
    with accelerator.device_index(1):
        assert accelerator.current_device_idx() == mydev.current_device() == 1
        x, side = torch.ones(1, device="mydev"), torch.Stream()
        assert accelerator.memory_allocated() == mydev.memory_allocated(x.device) > 0
        assert accelerator.memory_reserved() == mydev.memory_reserved()
        assert accelerator.max_memory_allocated() == mydev.max_memory_allocated()
        assert accelerator.max_memory_reserved() == mydev.max_memory_reserved()
        accelerator.set_stream(side)
        assert mydev.current_stream() == side
        accelerator.set_stream(mydev.default_stream())
        accelerator.set_device_index(0)
        assert accelerator.current_device_index() == 0


def test_device_queries():
    x = torch.ones(1, device="mydev:1")
    with mydev.device_of(x), mydev.device_of(x.cpu()), mydev.device(-1):
        assert mydev.current_device() == 1
    properties = mydev.get_device_properties("mydev:1")
    assert (properties.name, properties.total_memory) == (
        mydev.get_device_name(),
        mydev.mem_get_info()[1],
    )
    assert (mydev.can_device_access_peer(0, 1), mydev.can_device_access_peer(1, 1)) == (True, False)


def test_seeding_all_devices():
    mydev.seed_all()
    assert mydev.default_generators[1].initial_seed() == mydev.initial_seed() != 0
    states = mydev.get_rng_state_all()
    first = [torch.rand(2, device=f"mydev:{i}").tolist() for i in range(2)]
    mydev.seed()
    mydev.set_rng_state_all(states)
    assert [torch.rand(2, device=f"mydev:{i}").tolist() for i in range(2)] == first


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_legacy_types():
    x = mydev.LongTensor([1, 2])
    assert (x.tolist(), x.dtype, x.is_mydev) == ([1, 2], torch.int64, True)
    assert mydev.HalfTensor(2, 3).shape == (2, 3)
    assert isinstance(x, mydev.LongTensor)
    assert not isinstance(x.cpu(), mydev.LongTensor)
    assert torch.ones(1).type(mydev.DoubleTensor).type() == "torch.mydev.DoubleTensor"
    storage = mydev.FloatStorage([1, 2])
    assert (storage.tolist(), isinstance(storage, mydev.FloatStorage)) == ([1, 2], True)


def test_submodules_import():
    from torch.mydev.amp import autocast
    from torch.mydev.streams import Stream

    assert (autocast, Stream) == (mydev.amp.autocast, mydev.Stream)
