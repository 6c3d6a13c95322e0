"""Different saved-tensor hooks for different ops. docs/save-policy.md is the guide."""

import contextlib
import functools
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import _get_sequence_nr
from torch.multiprocessing.reductions import StorageWeakRef

from torch_mydev._distributed import replica_threads
from torch_mydev._toolkit.autocast import no_autocast
from torch_mydev._toolkit.tables import table
from torch_mydev.autograd import _op_stack
from torch_mydev.autograd._delicate import (
    FUSED_ATTENTION,
    LOGITS,
    NEED_SMALL_VALUES,
    SAVES_EARLY,
    is_delicate,
    is_in_norm,
    is_infinite_norm,
    running_node,
)
from torch_mydev.autograd._layout import Layout
from torch_mydev.autograd._op_keys import OpKeys, surroundings
from torch_mydev.autograd._policies import Cast, Packed, Policy
from torch_mydev.autograd._saturation import with_care
from torch_mydev.autograd._uncompiled import never_compiled
from torch_mydev.autograd._weights import is_weight

Unpack = Callable[[], torch.Tensor]
_BFLOAT16 = Cast(torch.bfloat16)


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
        cells = [(name, *(f"{n:,}" for n in vars(row).values())) for name, row in rows]
        return table(("op", "tensors", "bytes before", "bytes after"), cells)


@contextlib.contextmanager
@never_compiled
def save_policy(
    policies: Mapping[Any, Policy | None] | None = None, default: Policy | None = None
) -> Iterator[Report]:
    """A context in which what each op saves for backward is packed by that op's policy.

    A key is an op's name, a function, an autograd Function, a module, a class of modules, or a
    pattern for their names. It matches the op that saves and the calls around it; the innermost match
    wins. None keeps a tensor as it is. The context gives a report, which it fills as tensors are saved.
    """
    with policy_for_one_label(policies, default, None) as report:
        yield report


@contextlib.contextmanager
@never_compiled
def policy_for_one_label(
    policies: Mapping[Any, Policy | None] | None, default: Policy | None, only: str | None
) -> Iterator[Report]:
    """It packs only what the report has under that label, or with None all."""
    policies = {} if policies is None else policies
    if not isinstance(policies, Mapping):
        raise TypeError(f"save_policy: policies must be a dict, not {type(policies).__name__}")
    for key, policy in [*policies.items(), ("default", default)]:
        if policy is not None and not isinstance(policy, Policy):
            raise TypeError(
                f"save_policy: the policy for {key!r} is {policy!r}; "
                "give one such as Cast(dtype) or Offload()"
            )

    context = _Context(OpKeys(policies), default, *_hooks_in_force())
    context.only = only
    with context.entered():
        yield context.report
    if context.keys.unmatched and context.report:
        patterns = ", ".join(sorted(context.keys.unmatched))
        warnings.warn(f"save_policy: no module that ran has a name like {patterns}", stacklevel=5)


def policy_for_states() -> tuple[Callable[[torch.Tensor], Unpack], bool]:
    """What stores a tensor of a loop's under this thread's policy, also later, and if it is lossy.

    Steps run again from such a state, and magnify its error, so a default packs it only exactly.
    """
    context, _ = _hooks_in_force()
    label, policy, is_default = context._choose([]) if context else ("", None, True)
    if (
        context is None
        or policy is None
        or (is_default and policy._is_lossy and policy._is_built_in)
    ):
        return lambda tensor: lambda: tensor, False
    label = "(states)" if is_default else label

    def store(tensor: torch.Tensor) -> Unpack:
        if (
            not _is_plain(tensor)
            or (layout := Layout(tensor)).overlaps
            or context.only not in (None, label)
        ):
            return lambda: tensor
        with torch.no_grad(), no_autocast(tensor):
            packed = policy._pack(layout.flat(tensor) if policy._is_built_in else tensor)
        context._count(label, tensor, packed.nbytes if packed else tensor.nbytes)
        if packed is None:
            return lambda: tensor
        return (lambda: layout.restored(packed.unpack())) if policy._is_built_in else packed.unpack

    return store, policy._is_lossy


def policy_for_other_threads() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Gives a function whose context puts another thread under this one's `save_policy`, if any.

    Other saved-tensor hooks stay behind: those of checkpoint and of iterate tell tensors apart by
    the order in which they are saved, which several threads would not keep.
    """
    outer, _ = _hooks_in_force()
    if outer is None:
        return contextlib.nullcontext
    around = [*surroundings(outer.op_stack.names(), outer.with_python), *outer.around]

    def entered() -> contextlib.AbstractContextManager[object]:
        context = _Context(OpKeys({}), None, outer, None)
        context.around = around
        return context.entered()

    return entered


replica_threads.carriers.append(policy_for_other_threads)


def _hooks_in_force() -> tuple["_Context | None", Any]:
    """The save_policy that this thread is directly under, and the other hooks around that."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    owner = getattr(hooks[0], "__self__", None) if hooks else None
    return (owner, owner.foreign) if isinstance(owner, _Context) else (None, hooks)


_counting = threading.Lock()


@never_compiled
def _unpack(unpack: Unpack) -> torch.Tensor:
    return unpack()


class _Context:
    """One thread's hooks.

    torch calls only the innermost hooks, so those around this context are passed what it leaves:
    the keys of `outer` join in, and `foreign` ones, such as checkpoint's, keep working.
    """

    def __init__(
        self,
        keys: OpKeys[Policy | None],
        default: Policy | None,
        outer: "_Context | None",
        foreign: Any,
    ) -> None:
        self.keys, self.default, self.outer, self.foreign = keys, default, outer, foreign
        self.op_stack: _op_stack.OpStack = outer.op_stack if outer else _op_stack.make()
        self.thread = threading.get_ident()
        self.report = Report()
        self.only: str | None = outer.only if outer else None
        # What the thread that started this one is in.
        self.around: list[object] = outer.around if outer else []
        self.shared: weakref.WeakValueDictionary[object, _Shared] = (
            outer.shared if outer and outer.thread == self.thread else weakref.WeakValueDictionary()
        )
        self.with_python = any(not isinstance(t, str) for c in self.chain for t in c.keys.by_target)
        self.undecided: list[_Undecided] = []

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.outer is None or self.outer.thread != self.thread:
                stack.enter_context(self.op_stack.watching())
            stack.callback(self.undecided.clear)
            with torch.autograd.graph.saved_tensors_hooks(self.pack, _unpack):
                yield

    @property
    def chain(self) -> list["_Context"]:
        return [self, *(self.outer.chain if self.outer else [])]

    def _choose(self, ops: list[str]) -> tuple[str, Policy | None, bool]:
        """The label for the report, the policy, and whether that is only the default."""
        chain = self.chain
        for target in itertools.chain(surroundings(ops, self.with_python), self.around):
            for context in chain:
                if found := context.keys.find(target):
                    return *found, False
        default = next((c.default for c in chain if c.default is not None), None)
        return ops[0].removeprefix("aten::") if ops else "(no op)", default, True

    def _needs_small_values(self, tensor: torch.Tensor, ops: list[str]) -> bool:
        if ops and ops[-1].removesuffix("_") in NEED_SMALL_VALUES:
            return True
        return self._held(tensor, _BFLOAT16) is not None

    def _held(self, tensor: torch.Tensor, policy: Policy | None) -> "_Shared | None":
        if not _is_plain(tensor) or not (layout := Layout(tensor)).is_dense:
            return None
        return self.shared.get(_key(tensor, layout, policy))

    @never_compiled
    def pack(self, tensor: torch.Tensor) -> Unpack:
        ops = self.op_stack.names()
        label, policy, is_default = self._choose(ops)
        policy = policy if self.only in (None, label) else None
        if policy is not None and not policy._is_built_in:
            packed = policy._pack(tensor.detach())
            assert packed is not None
            self._count(label, tensor, packed.nbytes)
            return _checked(packed.unpack, tensor)
        if (ops and ops[-1] in SAVES_EARLY) or is_weight(tensor, ops):
            return self._kept(tensor)
        if policy is not None and policy._is_lossy:
            if not FUSED_ATTENTION.isdisjoint(ops) and policy._rounds:
                return self._pack_for_attention(tensor, label, policy)
            if policy._rounds and policy._swamps_small_values and "aten::pow" in ops:
                policy = _BFLOAT16  # A power may divide, but most do not, and some are large.
            # Only the key of an op asks for logits.
            is_logits = not LOGITS.isdisjoint(ops) and not any(
                c.keys.find(op) for c in self.chain for op in ops
            )
            if is_logits or is_delicate(tensor, ops, policy._swamps_small_values):
                self._make_exact(tensor, policy)
                return self._pack_by(tensor, label, None, is_delicate=True)
            if self._is_exact(tensor):
                policy = None
            elif is_in_norm(ops):
                return self._pack_for_norm(tensor, label, policy)
            elif (
                policy._swamps_small_values and is_default and self._needs_small_values(tensor, ops)
            ):
                policy = _BFLOAT16
        return self._pack_by(tensor, label, policy)

    def _is_exact(self, tensor: torch.Tensor) -> bool:
        """Whether an op that would magnify its error holds it, so that a packed copy only adds."""
        shared = self._held(tensor, None)
        return shared is not None and shared.is_delicate

    def _make_exact(self, tensor: torch.Tensor, policy: Policy) -> None:
        """The op that made a spared tensor gets it whole too, since their slopes may cancel.

        A sigmoid's does with that of binary_cross_entropy, and a softmax's with that of log.
        """
        for shared in filter(None, (self._held(tensor, one) for one in (policy, _BFLOAT16))):
            if shared.packed is not None:
                flat = functools.partial(Layout(tensor).flat, tensor.detach())
                shared.packed = Packed(flat, tensor.nbytes)

    def _pack_for_attention(self, tensor: torch.Tensor, label: str, policy: Policy) -> Unpack:
        """Only the values and the result may be rounded, and the result tells which those are."""
        policy = _BFLOAT16 if policy._swamps_small_values else policy
        if (node := running_node(tensor)) is None:
            self._make_exact(tensor, policy)
            self.undecided.append(_Undecided(tensor))
            return self.undecided[-1]
        values = node._raw_saved_value.data
        waiting, self.undecided[:] = (
            [w for w in self.undecided if w.next_node == _get_sequence_nr()],
            [],
        )
        for one in sorted(waiting, key=lambda one: one is values):
            saved = one.unpack()
            # Those that share their memory with the queries would stay all the same.
            is_own = (
                one is values
                and saved.untyped_storage().nbytes() == saved.nbytes
                and not self._is_exact(saved)
            )
            one.unpack = self._pack_by(saved, label, policy if is_own else None, not is_own)
        return self._pack_by(tensor, label, policy)

    def _pack_for_norm(self, tensor: torch.Tensor, label: str, policy: Policy) -> Unpack:
        """A norm's inputs wait for its result, which tells whether they may be rounded."""
        is_infinite = is_infinite_norm(tensor)
        if is_infinite is None:
            self.undecided.append(_Undecided(tensor))
            return self.undecided[-1]
        chosen = None if is_infinite else policy
        while self.undecided:
            waiting = self.undecided.pop(0)
            if waiting.next_node == _get_sequence_nr():  # Otherwise its own norm raised.
                waiting.unpack = self._pack_by(waiting.unpack(), label, chosen)
        return self._pack_by(tensor, label, chosen)

    def _pack_by(
        self, tensor: torch.Tensor, label: str, policy: Policy | None, is_delicate: bool = False
    ) -> Unpack:
        if not _is_plain(tensor) or (layout := Layout(tensor)).overlaps:
            return self._kept(tensor)

        key = _key(tensor, layout, policy)
        shared = self.shared.get(key)
        if shared is None:
            with torch.no_grad(), no_autocast(tensor):
                shared = self.shared[key] = _Shared(
                    with_care(policy, tensor)._pack(layout.flat(tensor.detach()))
                    if policy
                    else None
                )
            self._count(label, tensor, shared.packed.nbytes if shared.packed else tensor.nbytes)

        shared.is_delicate |= is_delicate
        if shared.packed is None:
            kept = self._kept(tensor)
            # The entry lives while the save does, so that the report counts the tensor once.
            return functools.partial(lambda entry: kept(), shared)
        return _checked(lambda: layout.restored(shared.unpack()), tensor)

    def _kept(self, tensor: torch.Tensor) -> Unpack:
        if self.foreign:
            packed, unpack = self.foreign[0](tensor), self.foreign[1]
            return lambda: unpack(packed)
        kept = tensor.detach()  # A saved output would otherwise keep its own node alive.
        return _checked(lambda: kept, tensor)

    def _count(self, label: str, tensor: torch.Tensor, after: int) -> None:
        before = tensor.numel() * tensor.itemsize
        with _counting:
            for context in self.chain:
                row = context.report.setdefault(label, Row())
                row.tensors += 1
                row.bytes_before += before
                row.bytes_after += after


class _Undecided:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.unpack: Unpack = lambda: tensor
        self.next_node = _get_sequence_nr()

    def __call__(self) -> torch.Tensor:
        return self.unpack()


@dataclass(eq=False)
class _Shared:
    packed: Packed | None
    is_delicate: bool = False

    def unpack(self) -> torch.Tensor:
        assert self.packed is not None
        return self.packed.unpack()


def _key(tensor: torch.Tensor, layout: Layout, policy: Policy | None) -> object:
    storage = StorageWeakRef(tensor.untyped_storage())
    return storage, tensor.storage_offset(), layout.key, tensor.dtype, tensor._version, policy


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg())
        and tensor.dim() > 0
        and tensor.numel() > 0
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
