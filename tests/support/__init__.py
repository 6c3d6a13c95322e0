"""What several test files share."""

import contextlib
import copy
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_mydev import _C

ROOT = Path(__file__).resolve().parents[2]
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
SUMMED_IN_FLOAT32 = [torch.float32, torch.float16, torch.bfloat16]


def to_device(tensor, device="mydev"):
    """A leaf with the same values, strides and offset; `.to()` would make it dense."""
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device, copy=True)
    moved = torch.empty(0, dtype=tensor.dtype, device=device)
    moved.set_(storage.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(moved, tensor.is_conj())
    torch._C._set_neg(moved, tensor.is_neg())
    return moved.requires_grad_(tensor.requires_grad)


def assert_matches(actual, expected, **tolerances):
    """`actual` is on the device, and equals `expected`, which is on the CPU."""
    for leaf in tree_leaves(actual):
        assert not isinstance(leaf, torch.Tensor) or leaf.is_mydev
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)


def _outcome(function, inputs, move, draw):
    """A function's or module's results, the gradients of inputs and parameters, and its buffers."""
    moved = tree_map_only(torch.Tensor, move, inputs)
    is_module = isinstance(function, torch.nn.Module)
    callee = copy.deepcopy(function)._apply(move) if is_module else function
    results = callee(*moved)
    outputs = [t for t in tree_leaves(results) if getattr(t, "requires_grad", False)]
    sources = [t for t in tree_leaves(moved) if getattr(t, "requires_grad", False)]
    sources += callee.parameters() if is_module else []
    seeded = torch.Generator().manual_seed(1)
    weights = [draw(t.shape, generator=seeded).to(t) for t in outputs]
    grads = torch.autograd.grad(outputs, sources, weights) if outputs else ()
    return results, grads, list(callee.buffers()) if is_module else []


def assert_same_as_cpu(function, *inputs, **tolerances):
    def on(device):
        return _outcome(function, inputs, lambda t: to_device(t, device), torch.randn)

    assert_matches(on("mydev"), on("cpu"), **tolerances)


def assert_near_float64(function, *inputs, ulps):
    """Each tensor of the outcome is within so many of its dtype's epsilon of its largest value."""

    def widen(t):
        return t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t

    def draw(shape, generator):
        return torch.randint(-4, 5, shape, generator=generator)  # Every dtype holds these.

    found, exact = (tree_leaves(_outcome(function, inputs, f, draw)) for f in (to_device, widen))
    for actual, expected in zip(found, exact, strict=True):
        epsilon = torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
        bound = ulps * epsilon * expected.abs().max().item()
        assert_matches(actual, expected, check_dtype=False, rtol=0, atol=bound)


@contextlib.contextmanager
def launches():
    """Gives a list that holds, after the block, the name of all that it launched."""
    log, names = _C.LaunchLog(), []
    log.start()
    try:
        yield names
    finally:
        log.stop()
        names += log.names()


def has_mapping():
    return _C.has_mapping()


def run(command, *, check=True, cwd=ROOT, timeout=900, **environment):
    result = subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in environment.items()},
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def run_python(code, **options):
    """For what needs a process of its own. Upper-case options are environment variables."""
    return run([sys.executable, "-c", textwrap.dedent(code)], **options)


def run_tests(*arguments, **environment):
    """Runs part of this suite again under other settings."""
    return run(
        [sys.executable, "-m", "pytest", "-xq", "-pno:cacheprovider", *arguments], **environment
    )
