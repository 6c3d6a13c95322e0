"""Every float32 entry of torch's OpInfo database, against the CPU: values and gradients.

The default run takes each entry's first samples. `make test-ops` takes them all.
"""

import contextlib
import itertools

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

from support import assert_matches, to_device

QUICK_SAMPLES = 6

# These count as failures. Each is run all the same, and the test fails if one starts to pass.
KNOWN_FAILURES = dict.fromkeys(
    ["sparse.mm.reduce", "sparse.sampled_addmm", "to_sparse"], "needs sparse tensors"
)

UNINITIALIZED = {
    *("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"),
}


# They have the float32 dtype but run only on CUDA, so the CPU gives nothing to compare with.
def runs_on_cpu(op):
    return torch.float32 in op.supported_dtypes("cpu") and not op.name.startswith("jiterator")


def entries():
    for op in filter(runs_on_cpu, op_db):
        reason = KNOWN_FAILURES.get(op.full_name)
        marks = [pytest.mark.xfail(reason=reason, strict=True)] if reason else []
        yield pytest.param(op, id=op.full_name, marks=marks)


def move(value, device):
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            return value.detach().to(device).requires_grad_(value.requires_grad)
        return to_device(value, device)
    if isinstance(value, str | torch.device) and str(value) == "cpu":
        return device
    return value


def call(op, sample, device):
    """Returns the results, the inputs afterwards, and the gradients."""
    given = (sample.input, sample.args, sample.kwargs)
    first, args, kwargs = moved = tree_map(lambda v: move(v, device), given)
    if op.name == "tensor_split":  # As on CUDA, a tensor of split points stays on the CPU.
        args = sample.args
    if op.is_factory_function or op.name in ("linspace", "logspace"):
        kwargs["device"] = device
    torch.manual_seed(0)
    results = op(first, *args, **kwargs)

    tensors = [t for t in tree_leaves((first, kwargs, moved[1])) if isinstance(t, torch.Tensor)]
    sources = [t for t in tensors if t.requires_grad]
    outputs = tree_leaves(sample.output_process_fn_grad(results)) if sources else []
    outputs = [t for t in outputs if getattr(t, "requires_grad", False)]
    seeded = torch.Generator().manual_seed(1)
    weights = [torch.randn(t.shape, generator=seeded, dtype=t.dtype).to(t.device) for t in outputs]
    grads = torch.autograd.grad(outputs, sources, weights, allow_unused=True) if outputs else ()
    return results, tensors, grads


def shapes(tree):
    return [(t.shape, t.dtype) if isinstance(t, torch.Tensor) else t for t in tree_leaves(tree)]


def cpu_drew_numbers():
    """Since it was last seeded. The database seeds some of its ops itself."""
    fresh = torch.Generator().manual_seed(torch.initial_seed())
    return not torch.equal(torch.get_rng_state(), fresh.get_state())


def check_sample(op, sample):
    expected = call(op, sample, "cpu")
    is_random = cpu_drew_numbers()
    actual = call(op, sample, "mydev")
    assert not cpu_drew_numbers()
    if not is_random and op.name not in UNINITIALIZED:
        assert_matches(actual, expected)
        return
    assert shapes(actual) == shapes(expected)
    assert all(t.is_mydev for t in tree_leaves(actual) if isinstance(t, torch.Tensor))
    if is_random:
        again = call(op, sample, "mydev")
        torch.testing.assert_close(again, actual, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("op", list(entries()))
@pytest.mark.parametrize("limit", [QUICK_SAMPLES, pytest.param(None, marks=pytest.mark.slow)])
def test_op_matches_cpu(op, limit, monkeypatch):
    # The database would put the generators back, and hide that an op drew from them.
    monkeypatch.setattr(torch.testing._utils, "freeze_rng_state", contextlib.nullcontext)
    differentiable = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    samples = op.sample_inputs("cpu", torch.float32, requires_grad=differentiable)
    checked = 0
    for sample in itertools.islice(samples, limit):
        check_sample(op, sample)
        checked += 1
    assert checked
