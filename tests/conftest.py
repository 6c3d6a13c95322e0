import pytest
import torch

import torch_mydev

torch_mydev.activate()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
