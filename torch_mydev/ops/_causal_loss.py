"""linear_cross_entropy within a causal language model of transformers'."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from torch_mydev._toolkit.autocast import AutocastState
from torch_mydev.ops._linear_cross_entropy import linear_cross_entropy

_Model = TypeVar("_Model", bound=nn.Module)


def fuse_causal_loss(model: _Model) -> _Model:
    """Makes the model take its training loss by `linear_cross_entropy`, and returns the model.

    Its logits are then computed only if something asks for their values.
    """
    from transformers.loss.loss_utils import ForCausalLMLoss

    modules: Any = model.modules() if isinstance(model, nn.Module) else ()
    for owner in (module for module in modules if hasattr(type(module), "loss_function")):
        head = owner.get_output_embeddings()
        if type(head) in (nn.Linear, _Head) and owner.loss_function in (ForCausalLMLoss, _loss):
            head.__class__, owner.loss_function = _Head, _loss
            return model
    raise TypeError(
        f"fuse_causal_loss: {type(model).__name__} holds no transformers model that has the usual "
        "causal loss, and a plain nn.Linear for its head"
    )


class _Head(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        is_plain = type(input) is Tensor and type(self.weight) is nn.Parameter
        if (
            not (self.training and torch.is_grad_enabled() and is_plain)
            or torch.compiler.is_compiling()
        ):
            return super().forward(input)
        return _Logits(input, self.weight, self.bias, AutocastState(input.device.type), False)


class _Logits(Tensor):
    """Stands for a head's result, and turns into it for any op that needs the values."""

    @staticmethod
    def __new__(
        cls, hidden: Tensor, weight: Tensor, _: Any, autocast: AutocastState, is_float: bool
    ) -> Any:
        dtype = torch.float32 if is_float else autocast.lowered(hidden[:0]).dtype
        shape = (*hidden.shape[:-1], len(weight))
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=hidden.device)

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        autocast: AutocastState,
        is_float: bool,
    ) -> None:
        self.layer, self.autocast, self.is_float = (hidden, weight, bias), autocast, is_float
        self.weight_version = weight._version
        self.computed: Tensor | None = None

    def compute(self) -> Tensor:
        if self.computed is None:
            if self.layer[1]._version != self.weight_version:
                raise RuntimeError(
                    "fuse_causal_loss: the head has changed since these logits' forward pass; use "
                    "them before the optimizer's step"
                )
            with self.autocast.restored():
                logits = F.linear(*self.layer).to(self.dtype)
            if not torch.is_grad_enabled():
                return logits
            self.computed = logits
        return self.computed

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.float and args[0].computed is None:
            hidden, weight, bias = args[0].layer
            return cls(hidden, weight, bias, args[0].autocast, True)
        if func not in _NEED_NO_VALUES:
            args, kwargs = tree_map_only(cls, cls.compute, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"fuse_causal_loss: {func} got logits that have not been computed; pass logits.clone()"
        )


# Wrappers such as DDP look at every result for one that needs a gradient.
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in "shape dtype device ndim requires_grad".split()),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


def _loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **more: Any,
) -> Tensor:
    """Takes the arguments of transformers' own."""
    if not isinstance(logits, _Logits) or logits.computed is not None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        options: Any = num_items_in_batch, ignore_index, shift_labels
        return ForCausalLMLoss(logits.contiguous(), labels, vocab_size, *options, **more)
    hidden, weight, bias = logits.layer
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    autocast = logits.autocast
    # As there, the loss is in float32, whatever the model's dtype.
    is_half = not autocast.enabled and hidden.itemsize == 2
    with torch.autocast(hidden.device.type, hidden.dtype) if is_half else autocast.restored():
        loss = linear_cross_entropy(
            hidden.flatten(0, -2),
            weight,
            shift_labels.flatten().to(hidden.device),
            linear_bias=bias,
            reduction="mean" if num_items_in_batch is None else "sum",
            ignore_index=ignore_index,
        )
    if num_items_in_batch is None:
        return loss
    return loss / torch.as_tensor(num_items_in_batch).to(loss.device)
