"""linear_cross_entropy within a causal language model of transformers'."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_mydev.ops._lazy_logits import LazyLogits, lazy_linear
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
        # PEFT may have put a wrapper and copies in its place.
        layers = [] if head is None else [x for x in head.modules() if type(x) in (nn.Linear, Head)]
        heads = [layer for layer in layers if layer.weight.shape == head.weight.shape]
        if heads and owner.loss_function in (ForCausalLMLoss, _loss):
            for layer in heads:
                layer.__class__ = Head
            owner.loss_function = _loss
            return model
    raise TypeError(
        f"fuse_causal_loss: {type(model).__name__} holds no transformers model that has the usual "
        "causal loss, and a plain nn.Linear for its head"
    )


class Head(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        is_plain = type(input) is Tensor and type(self.weight) is nn.Parameter
        is_watched = self._backward_hooks or self._backward_pre_hooks
        is_training = self.training and torch.is_grad_enabled()
        if not (is_training and is_plain) or is_watched or torch.compiler.is_compiling():
            return super().forward(input)
        return lazy_linear(input, self.weight, self.bias)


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
    if not isinstance(logits, LazyLogits) or logits.computed is not None:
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
