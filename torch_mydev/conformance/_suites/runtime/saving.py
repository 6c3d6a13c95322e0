"""torch.save, torch.load, pickle and deepcopy."""

import copy
import io
import pickle
from typing import Any

import torch

from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._suites.runtime import DTYPES, check, counting, expect_same

# torch copies a storage as a tensor of bytes.
_NEEDS = (torch.float32, torch.uint8)


def _reloaded(value: Any, map_location: Any = None) -> Any:
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, map_location, weights_only=True)


@check(DTYPES, accelerator_only=False, needs=[torch.uint8])
def round_trip(run: Run, dtype: torch.dtype) -> None:
    host = counting(dtype, 3, 4)
    expect_same(run, "a loaded tensor", _reloaded(host.to(run.device)[1:].T), host[1:].T)


@check(accelerator_only=False, needs=_NEEDS)
def map_location(run: Run) -> None:
    host = counting(torch.float32, 3, 4)
    expect_same(run, "a tensor loaded onto the device", _reloaded(host, run.device), host)
    loaded = _reloaded(host.to(run.device), "cpu")
    expect_same(run, "a tensor loaded onto the CPU", loaded, host, on="cpu")


@check(accelerator_only=False, needs=_NEEDS)
def views_stay_shared(run: Run) -> None:
    base = torch.zeros(6, device=run.device)
    for how, duplicate in (("torch.load", _reloaded), ("deepcopy", copy.deepcopy)):
        whole, tail = duplicate([base, base[4:]])
        tail.fill_(1)
        expect_same(run, f"a base after {how}", whole, torch.tensor([0.0, 0, 0, 0, 1, 1]))
    expect_same(run, "the original", base, torch.zeros(6))


@check(accelerator_only=False, needs=_NEEDS)
def plain_pickle(run: Run) -> None:
    host = counting(torch.float32, 3, 4)
    expect_same(run, "an unpickled tensor", pickle.loads(pickle.dumps(host.to(run.device))), host)


@check(accelerator_only=False, needs=[*_NEEDS, torch.int64])
def sparse(run: Run) -> None:
    dense = counting(torch.float32, 3, 4)
    for host in (dense.to_sparse(), dense.to_sparse_csr()):
        expect_same(run, f"a loaded {host.layout} tensor", _reloaded(host.to(run.device)), host)


@check(accelerator_only=False, needs=_NEEDS)
def training_resumes(run: Run) -> None:
    def step(model: torch.nn.Linear, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        model(torch.ones(2, 3, device=run.device)).square().sum().backward()
        optimizer.step()

    first, second = (torch.nn.Linear(3, 2).to(run.device) for _ in range(2))
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.1) for model in (first, second)]
    step(first, optimizers[0])
    second.load_state_dict(_reloaded(first.state_dict(), "cpu"))
    optimizers[1].load_state_dict(_reloaded(optimizers[0].state_dict(), "cpu"))
    step(first, optimizers[0])
    step(second, optimizers[1])
    expect_same(run, "the weights after resuming", second.weight, first.weight.cpu(), exact=False)
