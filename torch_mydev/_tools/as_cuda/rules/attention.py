"""scaled_dot_product_attention chooses its backend as it does on CUDA.

The choice and the calls follow ATen/native/transformers/attention.cpp and cuda/sdp_utils.cpp.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from torch_mydev import _backend
from torch_mydev._tools.as_cuda import card, properties
from torch_mydev._tools.as_cuda.rules.attention_backends import (
    CUDNN,
    DECLINES,
    EFFICIENT,
    FLASH,
    MATH,
    Call,
    holds,
)
from torch_mydev._tools.as_cuda.rules.intercept import COMPOSITE_KEYS, intercept, refusal
from torch_mydev._tools.as_cuda.rules.no_second_derivative import Operands
from torch_mydev._tools.as_cuda.translating import for_the_program

aten = torch.ops.aten

_NAMES = {EFFICIENT: "Memory efficient", FLASH: "Flash attention", CUDNN: "cuDNN attention"}
_QUESTIONS = {FLASH: "flash", EFFICIENT: "mem_efficient", CUDNN: "cudnn"}
# With no card, a call runs if one of these takes it.
_ANY_GPU = ((7, 5), (8, 0), (9, 0))


def install(device_type: str) -> None:
    op = aten.scaled_dot_product_attention.default
    # Inference mode skips the autograd keys, which must be taken first to keep torch's kernel.
    for key in COMPOSITE_KEYS:
        intercept(op, _attention, key=key)
    for key in ("AutogradNestedTensor", "NestedTensorPrivateUse1"):
        intercept(op, _attention_if_ours, key=key)
    # In inference mode, tensor subclasses and dispatch modes get the op whole, and decompose it.
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    stock = functools.partial(op._op_dk, composite)
    op.py_impl(composite)(functools.partial(_attention_if_ours, stock))
    intercept(aten._fused_sdp_choice.default, _choice)

    for backend, name in _QUESTIONS.items():
        setattr(torch._C, f"_can_use_{name}_attention", functools.partial(_can_use, backend))
    for_the_program(torch.backends.cuda, "is_flash_attention_available", lambda stock: True)
    if properties.capability()[0] in (9, 10):
        others = [backend for backend in torch._C._get_sdp_priority_order() if backend != CUDNN]
        torch._C._set_sdp_priority_order([CUDNN, *others])


def _can_use(backend: int, params: Any, debug: bool = False) -> bool:
    call = Call(*(getattr(params, field) for field in Call._fields))
    if call.query.device.type != _backend.name:
        reason: str | None = "All tensors need to be on cuda device."
    else:
        reason = DECLINES[backend](call, properties.capability())
    if reason and debug:
        warnings.warn(reason, stacklevel=3)
    return not reason


def _choose(call: Call) -> int:
    capability, order = properties.capability(), torch._C._get_sdp_priority_order()
    for tried in (capability,) if card.gpu else (capability, *_ANY_GPU):
        for backend in order:
            if backend in DECLINES and not DECLINES[backend](call, tried):
                return backend
    for backend, name in _NAMES.items():
        warnings.warn(f"{name} kernel not used because:", stacklevel=2)
        warnings.warn(str(DECLINES[backend](call, capability)), stacklevel=2)
    raise refusal(RuntimeError, "No available kernel. Aborting execution.")


def _choice(
    proceed: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    return _choose(Call(query, key, value, mask, dropout, is_causal, enable_gqa))


def _attention_if_ours(proceed: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    is_ours = args and args[0].device.type == _backend.name and args[0].layout == torch.strided
    return _attention(proceed, *args, **kwargs) if is_ours else proceed(*args, **kwargs)


def _attention(
    proceed: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    call = Call(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    if _is_wrong_or_empty(call):
        return proceed(*call[:-1], scale=scale, enable_gqa=enable_gqa)
    backend = _choose(call)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(
            attn_mask, 0.0, attn_mask.new_full((), -math.inf, dtype=query.dtype)
        )
        call = call._replace(attn_mask=attn_mask)
    if backend == EFFICIENT and attn_mask is not None and attn_mask.dtype != query.dtype:
        backend = _for_a_wide_mask(call)
    if backend == MATH:
        return _math(call, scale)
    if call.is_nested:
        return _each_sequence(call, scale)
    if _suits_the_cpus_kernel(call):
        out = torch._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale
        )[0]
        return _heads_last(out) if backend == EFFICIENT else out
    if dropout_p and not card.gpu and _is_plain(call):
        return _unfused(call, backend, scale)
    return _fused(call, backend, scale)


def _is_wrong_or_empty(call: Call) -> bool:
    """torch deals with these before it chooses."""
    query, key, value, mask, *_ = call
    if mask is not None and (
        mask.dtype not in (torch.bool, torch.float32, query.dtype) or call.is_nested
    ):
        return True
    return (
        not query.dtype == key.dtype == value.dtype
        or not query.get_device() == key.get_device() == value.get_device()
        or min(query.dim(), key.dim(), value.dim()) < 2
        or holds(query.numel() == 0)
        or holds(value.numel() == 0)
    )


def _for_a_wide_mask(call: Call) -> int:
    """The efficient kernel refuses a mask of another dtype, but some GPUs choose another."""
    others = () if card.gpu else (CUDNN, MATH)
    return next((other for other in others if not DECLINES[other](call, (9, 0))), EFFICIENT)


def _is_plain(call: Call) -> bool:
    """Subclasses and modes, such as DTensor and the FLOP counter, expect CUDA's own ops."""
    return (
        type(call.query) is Tensor
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._are_functorch_transforms_active()
    )


def _math(call: Call, scale: float | None) -> Tensor:
    return torch._scaled_dot_product_attention_math(
        *call[:-1], scale=scale, enable_gqa=call.enable_gqa
    )[0]


def _unfused(call: Call, backend: int, scale: float | None) -> Tensor:
    """Faster than the fused kernels with dropout, but it keeps the weights for backward."""
    kernel = {EFFICIENT: "efficient", FLASH: "flash", CUDNN: "cudnn"}[backend]
    message = (
        f"derivative for aten::_scaled_dot_product_{kernel}_attention_backward is not implemented"
    )
    if call.needs_grad:
        query, key, value = Operands.apply(message, *call[:3])
        call = call._replace(query=query, key=key, value=value)
    out = _math(call, scale)
    if backend != EFFICIENT and call.query.stride(1) >= call.query.stride(2):
        return out
    return _heads_last(out)


def _heads_last(out: Tensor) -> Tensor:
    """The efficient kernel's result is always laid out as (batch, length, heads)."""
    return out if _has_heads_last(out) else out.transpose(1, 2).contiguous().transpose(1, 2)


def _has_heads_last(tensor: Tensor) -> bool:
    batch, head, row, _ = tensor.stride()
    return head < row <= batch


def _suits_the_cpus_kernel(call: Call) -> bool:
    """It needs no more Python, but has none of the temporaries that a card's memory counts."""
    query, key, value, mask, dropout, *_ = call
    if card.gpu or dropout or not _is_plain(call):
        return False
    if mask is not None and (
        mask.requires_grad or mask.dim() not in (2, 4) or mask.dtype != query.dtype
    ):
        return False
    return key.shape == value.shape and query.size(3) == key.size(3) > 1


def _fused(call: Call, backend: int, scale: float | None) -> Tensor:
    query, key, value, mask, dropout, is_causal, _ = call
    if backend == FLASH:
        size, operands = query.size(3), call[:3]
        if padding := -size % 8:
            operands = tuple(torch.nn.functional.pad(x, (0, padding)) for x in operands)  # type: ignore[assignment]
            scale = 1 / math.sqrt(size) if scale is None else scale
        out = aten._scaled_dot_product_flash_attention(*operands, dropout, is_causal, scale=scale)
        return cast(Tensor, out[0][..., :size] if padding else out[0])
    needs_grad = call.needs_grad or (mask is not None and mask.requires_grad)
    if mask is not None:
        mask = mask.expand(*query.shape[:3], key.size(2))
    op = aten._scaled_dot_product_efficient_attention
    if backend == CUDNN:
        op = aten._scaled_dot_product_cudnn_attention
    return cast(Tensor, op(query, key, value, mask, needs_grad, dropout, is_causal, scale=scale)[0])


def _each_sequence(call: Call, scale: float | None) -> Tensor:
    """For nested tensors of the strided layout. A batch or a head count of 1 is broadcast."""
    operands = [x.unbind() for x in call[:3]]
    batch, heads = (max(x.size(dim) for x in call[:3]) for dim in (0, 1))
    outs = []
    for sequence in zip(*(x * batch if len(x) == 1 else x for x in operands), strict=True):
        query, key, value = (x.expand(1, heads, -1, -1) for x in sequence)
        dense = call._replace(query=query, key=key, value=value)
        outs.append(_fused(dense, EFFICIENT, scale)[0].transpose(0, 1))
    return torch.nested.as_nested_tensor(outs).transpose(1, 2)
