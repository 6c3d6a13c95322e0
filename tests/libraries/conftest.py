"""The libraries take seconds to import, so the tests share a process, and import them on use."""

import gc
import importlib.util
import os
from unittest import mock

import pytest
import torch

from support import ROOT
from torch_mydev import sanitize


@pytest.fixture
def example():
    """Imports a file of examples/libraries/. What it sets for the process lasts for one test.

    The sanitizer is on, and must find nothing.
    """

    def load(name):
        spec = importlib.util.spec_from_file_location(name, ROOT / f"examples/libraries/{name}.py")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    with mock.patch.dict(os.environ), torch.mydev.device(0), sanitize():
        yield load


@pytest.fixture
def output_kinds():
    """A set that gains the device and dtype of each linear layer's output."""
    kinds = set()

    def note(module, _, output):
        if isinstance(module, torch.nn.Linear):
            kinds.add((str(output.device), output.dtype))

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield kinds


@pytest.fixture(autouse=True, scope="module")
def _frees_its_models():
    """Trainers are full of cycles, which would hold device memory into the allocator's tests."""
    yield
    gc.collect()
