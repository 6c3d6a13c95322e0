"""Different saved-tensor hooks for different ops. docs/save-policy.md is the guide."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torch_mydev import _extension
from torch_mydev._autocast import no_autocast
from torch_mydev.autograd._op_keys import OpKeys, surroundings
from torch_mydev.autograd._policies import Packed, Policy

Unpack = Callable[[], torch.Tensor]

# Their backward looks for the inputs that equal the result, and finds none among rounded ones.
_COMPARES = frozenset(
    f"aten::{name}"
    for name in "max min amax amin aminmax median nanmedian scatter_reduce index_reduce".split()
)


@dataclass
class Row:
    tensors: int = 0
    bytes_before: int = 0
    bytes_after: int = 0


class Report(dict[str, Row]):
    """For each op, the tensors that it saved and their bytes on the device, before and after."""

    def __str__(self) -> str:
        rows = sorted(self.items(), key=lambda item: -item[1].bytes_before)
        rows.append(
            ("total", Row(*(sum(vars(row)[key] for row in self.values()) for key in vars(Row()))))
        )
        width = max(len(name) for name, _ in rows)
        line = f"{{:<{width}}}  {{:>7}}  {{:>15}}  {{:>15}}".format
        lines = [line("op", "tensors", "bytes before", "bytes after")]
        lines += [line(name, *(f"{n:,}" for n in vars(row).values())) for name, row in rows]
        return "\n".join(lines)


@contextlib.contextmanager
def save_policy(
    policies: Mapping[Any, Policy | None] | None = None, default: Policy | None = None
) -> Iterator[Report]:
    """A context in which what each op saves for backward is packed by that op's policy.

    A key is an op's name, a function, or an autograd Function. It matches the op that saves and
    those around it; the innermost match wins. None keeps a tensor as it is. The context gives a
    report, which it fills as tensors are saved.
    """
    policies = {} if policies is None else policies
    if not isinstance(policies, Mapping):
        raise TypeError(f"save_policy: policies must be a dict, not {type(policies).__name__}")
    for key, policy in [*policies.items(), ("default", default)]:
        if policy is not None and not isinstance(policy, Policy):
            raise TypeError(
                f"save_policy: the policy for {key!r} is {policy!r}; "
                "give one such as Cast(dtype) or Offload()"
            )

    _extension.load()
    from torch_mydev import _C

    context = _Context(OpKeys(policies), default, _C.op_stack)
    watching = _C.watch_ops() if context.outer is None else None
    replications = _C.replications_seen()
    try:
        with torch.autograd.graph.saved_tensors_hooks(context.pack, lambda unpack: unpack()):
            yield context.report
    finally:
        if watching is not None:
            _C.unwatch_ops(watching)
    if context.outer is None and _C.replications_seen() != replications:
        warnings.warn(
            "save_policy did not reach DataParallel's replicas, which run on threads of their own; "
            "open it inside the forward of the module that DataParallel wraps",
            stacklevel=3,
        )


class _Context:
    def __init__(
        self, keys: OpKeys[Policy | None], default: Policy | None, op_stack: Callable[[], list[str]]
    ) -> None:
        self.keys, self.default, self.op_stack = keys, default, op_stack
        self.report = Report()
        # torch calls only the innermost hooks, so those around this context are passed what it
        # leaves: another save_policy's keys join in, and checkpoint's hooks, say, keep working.
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        owner = getattr(hooks[0], "__self__", None) if hooks else None
        self.outer: _Context | None = owner if isinstance(owner, _Context) else None
        self.foreign: Any = self.outer.foreign if self.outer else hooks
        self.shared: weakref.WeakValueDictionary[object, _Shared] = (
            self.outer.shared if self.outer else weakref.WeakValueDictionary()
        )
        self.with_python = any(not isinstance(t, str) for c in self.chain for t in c.keys.by_target)

    @property
    def chain(self) -> list["_Context"]:
        return [self, *(self.outer.chain if self.outer else [])]

    def _choose(self, ops: list[str]) -> tuple[str, Policy | None]:
        chain = self.chain
        for target in surroundings(ops, self.with_python):
            for context in chain:
                if found := context.keys.find(target):
                    return found
        default = next((c.default for c in chain if c.default is not None), None)
        return ops[0].removeprefix("aten::") if ops else "(no op)", default

    def pack(self, tensor: torch.Tensor) -> Unpack:
        ops = self.op_stack()
        label, policy = self._choose(ops)
        if policy is not None and not policy._is_built_in:
            packed = policy._pack(tensor.detach())
            assert packed is not None
            self._count(label, tensor, packed.nbytes)
            return _checked(packed.unpack, tensor)
        if policy is not None and policy._is_lossy and not _COMPARES.isdisjoint(ops):
            policy = None
        if _is_parameter(tensor) or not _is_plain(tensor):
            return self._kept(tensor)

        # Contiguous views of the same bytes are the same tensor, whatever their shapes.
        storage = StorageWeakRef(tensor.untyped_storage())
        layout = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
        key = (storage, tensor.storage_offset(), layout, tensor.dtype, tensor._version, policy)
        shared = self.shared.get(key)
        if shared is None:
            with torch.no_grad(), no_autocast(tensor):
                shared = self.shared[key] = _Shared(
                    policy._pack(tensor.detach()) if policy else None
                )
            self._count(label, tensor, shared.packed.nbytes if shared.packed else tensor.nbytes)

        shape, kept = tensor.shape, self._kept(tensor) if shared.packed is None else None
        if kept is not None:
            # The entry lives while the save does, so that the report counts the tensor once.
            return functools.partial(lambda entry: kept(), shared)
        return _checked(lambda: shared.unpack().view(shape), tensor)

    def _kept(self, tensor: torch.Tensor) -> Unpack:
        if self.foreign:
            packed, unpack = self.foreign[0](tensor), self.foreign[1]
            return lambda: unpack(packed)
        kept = tensor.detach()  # A saved output would otherwise keep its own node alive.
        return _checked(lambda: kept, tensor)

    def _count(self, label: str, tensor: torch.Tensor, after: int) -> None:
        for context in self.chain:
            row = context.report.setdefault(label, Row())
            row.tensors += 1
            row.bytes_before += tensor.numel() * tensor.itemsize
            row.bytes_after += after


@dataclass(eq=False)
class _Shared:
    packed: Packed | None

    def unpack(self) -> torch.Tensor:
        assert self.packed is not None
        return self.packed.unpack()


def _is_parameter(tensor: torch.Tensor) -> bool:
    """Also true of a view of one, and of the copies that autocast and DataParallel make of one."""
    base = tensor if tensor._base is None else tensor._base
    if base.grad_fn is not None and base.grad_fn.name() == "ToCopyBackward0":
        node = base.grad_fn.next_functions[0][0]
        base = getattr(node, "variable", base)
    else:
        node = base.grad_fn
    is_replica = node is not None and node.name() == "BroadcastBackward"
    return is_replica or isinstance(base, torch.nn.Parameter)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Dense, with memory for each element; packing a broadcast tensor would enlarge it."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
        and tensor.dim() > 0
        and all(
            stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
    )


def _checked(unpack: Unpack, tensor: torch.Tensor) -> Unpack:
    """Brings back autograd's check for in-place changes, which it skips under hooks."""
    # This shares the tensor's version counter, and none of its memory.
    witness, version = tensor.detach(), tensor._version
    if (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not tensor.is_nested
    ):
        witness.data = tensor.new_empty(0)

    def checked() -> torch.Tensor:
        if witness._version != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {witness._version}; expected {version}"
            )
        return unpack()

    return checked
