"""How much a lossy policy may round each tensor. _delicate.py has the kinds of op."""

import functools
from typing import Any

import torch
from torch.autograd import _get_sequence_nr

from torch_mydev.autograd import _delicate
from torch_mydev.autograd._attention import centred, has_an_offset, summing_to_one
from torch_mydev.autograd._holdings import Holdings, Unpack, checked_for_writes
from torch_mydev.autograd._layout import Layout
from torch_mydev.autograd._policies import Cast, Packed, Policy

_BFLOAT16 = Cast(torch.bfloat16)


class _Undecided:
    """An op's input, which waits until something tells more of that op."""

    def __init__(self, tensor: torch.Tensor, label: str, policy: Policy) -> None:
        self.tensor, self.label, self.policy, self.version = tensor, label, policy, tensor._version
        self.unpack = checked_for_writes(lambda: tensor, tensor)
        self.node = _get_sequence_nr() - 1

    def __call__(self) -> torch.Tensor:
        return self.unpack()

    def decide(self, holdings: Holdings, policy: Policy | None, is_delicate: bool = False) -> None:
        if self.tensor._version == self.version:
            self.unpack = holdings.add(self.tensor, self.label, policy, is_delicate)
        del self.tensor


class Rounding:
    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._inputs: list[_Undecided] = []  # Of the running op.
        self._bases: list[_Undecided] = []  # Of powers.

    def pack(
        self,
        tensor: torch.Tensor,
        ops: list[str],
        label: str,
        policy: Policy,
        named: list[str],
        is_default: bool,
    ) -> Unpack:
        """`named` are those of `ops` that are keys."""
        is_coarse = policy._swamps_small_values
        # Cast(bfloat16) never makes the host wait, and telling whether that is safe would.
        if policy._rounds and policy != _BFLOAT16 and not _delicate.FUSED_ATTENTION.isdisjoint(ops):
            return self._pack_for_attention(tensor, label, _BFLOAT16 if is_coarse else policy)
        if (
            policy._rounds
            and is_coarse
            and ops[-1:] == ["aten::pow"]
            and not self._is_exact(tensor)
        ):
            if _delicate.running_node(tensor) is not None:
                return self._holdings.add(tensor, label, _BFLOAT16)
            self._bases.append(_Undecided(tensor, label, policy))
            return self._bases[-1]
        is_logits = not named and not _delicate.LOGITS.isdisjoint(ops)
        if is_logits or _delicate.is_delicate(tensor, ops, is_coarse):
            self._make_exact(tensor, policy)
            return self._holdings.add(tensor, label, None, is_delicate=True)
        if self._is_exact(tensor):
            return self._holdings.add(tensor, label, None)
        if _delicate.is_in_norm(ops):
            return self._pack_for_norm(tensor, label, policy)
        is_asked_for = not is_default and (not policy._rounds or (bool(ops) and ops[-1] in named))
        if is_coarse and not is_asked_for and self._needs_small_values(tensor, ops):
            policy = _BFLOAT16
        if policy._rounds and ops[-1:] in (["aten::bmm"], ["aten::baddbmm"]):
            is_new = self._holdings.find(tensor, policy) is None
            policy = centred(policy, tensor) if is_new else policy
        unpack = self._holdings.add(tensor, label, policy)
        return summing_to_one(unpack, tensor) if policy._rounds else unpack

    def settle_powers(self, later: torch.Tensor | None) -> None:
        """A power shows its exponent only to what is computed from it. One under 1 divides."""
        latest = _get_sequence_nr() - 1
        for base in [base for base in self._bases if later is None or base.node < latest]:
            self._bases.remove(base)
            exponent = getattr(
                _find(later is not None and later.grad_fn, base.node), "_saved_exponent", None
            )
            base.decide(
                self._holdings,
                base.policy if isinstance(exponent, int | float) and exponent >= 1 else _BFLOAT16,
            )

    def finish(self) -> None:
        self.settle_powers(None)
        self._inputs.clear()

    def _needs_small_values(self, tensor: torch.Tensor, ops: list[str]) -> bool:
        if ops and ops[-1].removesuffix("_") in _delicate.NEED_SMALL_VALUES:
            return True
        return self._holdings.find(tensor, _BFLOAT16) is not None

    def _is_exact(self, tensor: torch.Tensor) -> bool:
        """Whether an op that would magnify its error holds it, so that a packed copy only adds."""
        shared = self._holdings.find(tensor, None)
        return shared is not None and shared.is_delicate

    def _make_exact(self, tensor: torch.Tensor, policy: Policy) -> None:
        """The op that made a spared tensor gets it whole too, since their slopes may cancel.

        A sigmoid's does with that of binary_cross_entropy, and a softmax's with that of log.
        """
        for shared in filter(
            None, (self._holdings.find(tensor, one) for one in (policy, _BFLOAT16))
        ):
            if shared.packed is not None:
                flat = functools.partial(Layout(tensor).flat, tensor.detach())
                shared.packed = Packed(flat, tensor.nbytes)

    def _wait(self, tensor: torch.Tensor, label: str, policy: Policy) -> Unpack:
        self._inputs.append(_Undecided(tensor, label, policy))
        return self._inputs[-1]

    def _take_inputs(self) -> list[_Undecided]:
        """Others are those of an op that raised."""
        inputs, self._inputs = self._inputs, []
        return [one for one in inputs if one.node == _get_sequence_nr() - 1]

    def _pack_for_attention(self, tensor: torch.Tensor, label: str, policy: Policy) -> Unpack:
        """Only the values and the result may be rounded, and the result tells which those are."""
        if (node := _delicate.running_node(tensor)) is None:
            self._make_exact(tensor, policy)
            return self._wait(tensor, label, policy)
        values, keys = node._raw_saved_value.data, node._raw_saved_key.data
        is_safe = isinstance(keys, _Undecided) and not has_an_offset(keys.tensor)
        for one in sorted(self._take_inputs(), key=lambda one: one is values):
            # Values that share their memory with the queries would stay all the same.
            is_apart = one is values and one.tensor.untyped_storage().nbytes() == one.tensor.nbytes
            is_rounded = is_safe and is_apart and not self._is_exact(one.tensor)
            one.decide(self._holdings, policy if is_rounded else None, not is_rounded)
        return self._holdings.add(tensor, label, policy if is_safe else None, not is_safe)

    def _pack_for_norm(self, tensor: torch.Tensor, label: str, policy: Policy) -> Unpack:
        """A norm's inputs wait for its result, which tells whether they may be rounded."""
        is_infinite = _delicate.is_infinite_norm(tensor)
        if is_infinite is None:
            return self._wait(tensor, label, policy)
        for one in self._take_inputs():
            one.decide(self._holdings, None if is_infinite else policy)
        return self._holdings.add(tensor, label, None if is_infinite else policy)


def _find(node: Any, number: int) -> Any:
    """The node with that sequence number, among the latest that lead to this one."""
    nodes, seen = [node] if node else [], set()
    while nodes:
        node = nodes.pop()
        if node._sequence_nr() == number:
            return node
        if node._sequence_nr() > number and node not in seen:
            seen.add(node)
            nodes += (source for source, _ in node.next_functions if source is not None)
    return None
