import pytest
import torch


@pytest.fixture(params=["mydev", "cpu", *(["cuda"] if torch.cuda.is_available() else [])])
def device(request):
    return request.param
