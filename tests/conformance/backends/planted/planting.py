"""How a bug is declared and installed, and what the bugs share."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from numbers import Number

import torch
from torch.utils._pytree import tree_map_only

HALVES = (torch.float16, torch.bfloat16)
UP_TO_FLOAT32 = (*HALVES, torch.float32)
INF, NAN = float("inf"), float("nan")

BUGS = {}
_for_good = contextlib.ExitStack()


@dataclasses.dataclass(frozen=True)
class Bug:
    name: str
    report: str
    entries: tuple[str, ...]
    needs_huge: bool
    shows: Callable
    overloads: tuple[str, ...]
    kernel: Callable  # Takes the op's schema, the kernel that it replaces, and the op's arguments.

    @contextlib.contextmanager
    def planted(self):
        library = torch.library.Library("aten", "IMPL")
        try:
            for overload in self.overloads:
                self._override(library, overload)
            yield self
        finally:
            library._destroy()

    def _override(self, library, overload):
        packet, _, suffix = overload.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), suffix or "default")
        sound = torch.library.get_kernel(op, "PrivateUse1")

        def kernel(keys, *args, **kwargs):
            def run(*args, **kwargs):
                # A number that stands for a tensor comes as a number, which call_boxed refuses.
                pairs = zip(op._schema.arguments, args, strict=False)
                if any(str(a.type) == "Tensor" and isinstance(v, Number) for a, v in pairs):
                    return _on_cpu(op, args, kwargs)
                return sound.call_boxed(keys, *args, **kwargs)

            return self.kernel(op._schema, run, *args, **kwargs)

        library.impl(op, kernel, "PrivateUse1", with_keyset=True, allow_override=True)


def _on_cpu(op, args, kwargs):
    cpu_args, cpu_kwargs = tree_map_only(torch.Tensor, mirror, (args, kwargs))
    result = op.overloadpacket(*cpu_args, **cpu_kwargs)
    if not op._schema.is_mutable:
        return result.to(next(x.device for x in args if not is_cpu_scalar(x)))
    written = kwargs.get("out", args[0])
    return (written if written.shape == result.shape else written.resize_(result.shape)).copy_(
        result
    )


def plant_for_good(listed):
    names = [name.strip() for name in listed.split(",") if name.strip()]
    names = list(BUGS) if names == ["all"] else names
    if unknown := [name for name in names if name not in BUGS]:
        raise ValueError(f"PLANTED names no bug in {unknown}. Give 'all' or some of {sorted(BUGS)}")
    for name in dict.fromkeys(names):
        _for_good.enter_context(BUGS[name].planted())


def _declare(function, kernel, report, overloads, entries, shows, needs_huge=False):
    name, url = function.__name__, f"https://github.com/{report}"
    entries = tuple(entry.replace("F.", "nn.functional.") for entry in entries.split())
    assert name not in BUGS, name
    BUGS[name] = Bug(name, url, entries, needs_huge, shows, tuple(overloads.split()), kernel)
    return function


def intercepts(*details, **options):
    """Declares a bug that gets the sound kernel, and then the op's arguments as they are."""

    def declare(function):
        def kernel(schema, run, /, *args, **kwargs):
            return function(run, *args, **kwargs)

        return _declare(function, kernel, *details, **options)

    return declare


def miscomputes(*details, **options):
    """Declares a bug that computes, on the CPU, values that replace those of the sound kernel.

    Its parameters ask for the op's arguments by name. `x` is `self` or `input`, and `right` is the
    sound result. It returns the leading results, with None where the sound one stands. Errors,
    strides and the in-place and out= forms thus stay those of the sound kernel.
    """

    def declare(function):
        wanted = inspect.signature(function).parameters

        def kernel(schema, run, /, *args, **kwargs):
            names = ["x" if a.name in ("self", "input") else a.name for a in schema.arguments]
            given = dict(zip(names, (a.default_value for a in schema.arguments), strict=True))
            given |= dict(zip(names, args, strict=False)) | kwargs
            asked = {name: mirror(given[name]) for name in wanted if name in given}
            result = run(*args, **kwargs)
            if "right" in wanted:
                asked["right"] = mirror(_leaves(result)[0])
            if _leaves(result)[0].numel():
                for target, wrong in zip(_leaves(result), _leaves(function(**asked)), strict=False):
                    if wrong is not None:
                        target.copy_(wrong.reshape(target.shape))
            return result

        return _declare(function, kernel, *details, **options)

    return declare


def _leaves(result):
    return result if isinstance(result, tuple) else (result,)


def is_cpu_scalar(x):
    return not isinstance(x, torch.Tensor) or x.is_cpu


def memory(x):
    """All of a tensor's storage, as a vector."""
    return x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)


def mirror(x):
    """A copy on the CPU with the same strides, offset and surroundings."""
    if not isinstance(x, torch.Tensor):
        return x
    if not x.numel():
        return x.cpu()
    return memory(x).to("cpu", copy=True).as_strided(x.shape, x.stride(), x.storage_offset())


def read(x, shape=None, strides=None, offset=None):
    """What a kernel finds in the memory of `x`: by default it assumes a contiguous tensor."""
    shape = x.shape if shape is None else shape
    strides = strides or torch.empty(shape, device="meta").stride()
    offset = x.storage_offset() if offset is None else offset
    end = offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    found = memory(x).cpu()
    found = torch.cat([found, found.new_zeros(max(end - len(found), 0))])
    return found.as_strided(shape, strides, offset).to(x.device)


def draw(device, *shape, dtype=torch.float32):
    seeded = torch.Generator().manual_seed(len(shape) + sum(shape))
    return torch.randn(shape, generator=seeded).to(dtype).to(device)


def tensor(device, values, dtype=None):
    return torch.tensor(values, dtype=dtype).to(device)


def gradients(function, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    result = function(*inputs)
    grad = draw(result.device, *result.shape, dtype=result.dtype)
    return torch.autograd.grad(result, inputs, grad)
