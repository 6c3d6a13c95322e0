"""Different saved-tensor hooks for different ops. docs/save-policy.md is the guide."""

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torch_mydev._distributed import replica_threads
from torch_mydev._toolkit.autocast import no_autocast
from torch_mydev.autograd import _op_stack
from torch_mydev.autograd._delicate import SAVES_EARLY
from torch_mydev.autograd._holdings import Holdings, Unpack, checked_for_writes, is_plain
from torch_mydev.autograd._layout import Layout
from torch_mydev.autograd._op_keys import OpKeys, surroundings
from torch_mydev.autograd._policies import Policy
from torch_mydev.autograd._report import Report, Row
from torch_mydev.autograd._rounding import Rounding
from torch_mydev.autograd._uncompiled import never_compiled
from torch_mydev.autograd._weights import is_weight


@contextlib.contextmanager
@never_compiled
def save_policy(
    policies: Mapping[Any, Policy | None] | None = None, default: Policy | None = None
) -> Iterator[Report]:
    """A context in which what each op saves for backward is packed by that op's policy.

    A key is an op's name, a function, an autograd Function, a module, a class of modules, or a
    pattern for their names. It matches the op that saves and the calls around it; the innermost
    match wins. None keeps a tensor as it is. The context gives a report, which it fills as tensors
    are saved.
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
            not is_plain(tensor)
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
        is_nested = outer is not None and outer.thread == self.thread
        self.holdings: Holdings = Holdings(
            outer.holdings if outer and is_nested else None, foreign, self._count
        )
        self.with_python = any(not isinstance(t, str) for c in self.chain for t in c.keys.by_target)
        self.rounding = Rounding(self.holdings)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.outer is None or self.outer.thread != self.thread:
                stack.enter_context(self.op_stack.watching())
            stack.callback(self.rounding.finish)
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

    @never_compiled
    def pack(self, tensor: torch.Tensor) -> Unpack:
        ops = self.op_stack.names()
        label, policy, is_default = self._choose(ops)
        policy = policy if self.only in (None, label) else None
        self.rounding.settle_powers(tensor)
        if policy is not None and not policy._is_built_in:
            packed = policy._pack(tensor.detach())
            assert packed is not None
            self._count(label, tensor, packed.nbytes)
            return checked_for_writes(packed.unpack, tensor)
        if (ops and ops[-1] in SAVES_EARLY) or is_weight(tensor, ops):
            return self.holdings.kept(tensor)
        if policy is None or not policy._is_lossy:
            return self.holdings.add(tensor, label, policy)
        named = [op for op in ops if any(context.keys.find(op) for context in self.chain)]
        return self.rounding.pack(tensor, ops, label, policy, named, is_default)

    def _count(self, label: str, tensor: torch.Tensor, after: int) -> None:
        before = tensor.numel() * tensor.itemsize
        with _counting:
            for context in self.chain:
                row = context.report.setdefault(label, Row())
                row.tensors += 1
                row.bytes_before += before
                row.bytes_after += after
