"""Which saved tensors a lossy policy must leave exact, since backward would magnify the error."""

import math
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.autograd import _get_sequence_nr

_OPS = frozenset(
    f"aten::{name}"
    for name in (
        # These look for the inputs that equal the result, and find none among rounded ones.
        "max min amax amin aminmax median nanmedian maximum minimum fmax fmin _foreach_max "
        "scatter_reduce index_reduce segment_reduce "
        # These take the exponential of a difference between saved numbers, which may be large.
        "logsumexp logcumsumexp logaddexp logaddexp2 _ctc_loss "
        # Their slope is infinite at 1 or -1, which rounding can reach or pass.
        "acos asin acosh atanh erfinv log1p logit binary_cross_entropy"
    ).split()
)
# These do too, with the products of queries and keys.
FUSED_ATTENTION = frozenset(
    f"aten::_scaled_dot_product_{name}"
    for name in (
        "flash_attention_for_cpu",
        "flash_attention",
        "efficient_attention",
        "cudnn_attention",
    )
)
_OPS |= FUSED_ATTENTION
# A loss's logits are whole again at the peak of backward, so packing them seldom saves anything.
LOGITS = frozenset(
    f"aten::{name}"
    for name in "cross_entropy_loss _log_softmax nll_loss_forward nll_loss2d_forward".split()
)
# Of what these save, only the input needs a gradient. The rest is their statistics.
_WITH_STATISTICS = frozenset(
    f"aten::{name}"
    for name in (
        "native_layer_norm native_group_norm native_batch_norm _native_batch_norm_legit rms_norm "
        "_fused_rms_norm cudnn_batch_norm _batch_norm_with_update _weight_norm_interface"
    ).split()
)
# These compare too, if their order is infinite.
_NORMS = frozenset(
    f"aten::{name}" for name in "linalg_vector_norm norm dist _cdist_forward _pdist_forward".split()
)
# These compare too for such an order, which they do not show.
_OPS |= {"aten::renorm", "aten::renorm_", "aten::_foreach_norm"}
# These divide by what they save, whose small values a quantizer's step or a threshold would swamp.
_DIVIDING = _NORMS.union(
    f"aten::{name}"
    for name in (
        "log log2 log10 xlogy special_xlog1py special_entr div reciprocal sqrt rsqrt pow std prod "
        "cumprod atan2 hypot lgamma digamma _euclidean_dist"
    ).split()
)
# A quantizer's step is too coarse for these. Most often lead to a logarithm, whose large gradient
# then multiplies their smallest values. Attention's products sum terms that nearly cancel.
NEED_SMALL_VALUES = frozenset(
    f"aten::{name}"
    for name in "_softmax _safe_softmax sigmoid exp clamp clamp_min bmm baddbmm".split()
)
# This saves its noise before it draws it, so not even an exact policy can pack that.
SAVES_EARLY = ("aten::rrelu_with_noise", "aten::rrelu_with_noise_")
# The toolkit's ops save only their inputs, and compute all else again from those.
_TOOLKIT = "torch_mydev::"
_BOXING_MODULE = "torch._functorch._aot_autograd.utils"


def is_delicate(tensor: torch.Tensor, ops: list[str], swamps_small_values: bool) -> bool:
    """`ops` are those that this thread is in as it saves the tensor, outermost first."""
    if any(op.removesuffix("_") in _OPS or op.startswith(_TOOLKIT) for op in ops):
        return True
    if _is_statistic(tensor, ops):
        return True
    if swamps_small_values and ops and ops[-1].removesuffix("_") in _DIVIDING:
        return True
    return "CompiledFunction" in ops and _is_delicate_in_compiled_graph(tensor)


def _is_statistic(tensor: torch.Tensor, ops: list[str]) -> bool:
    """It is small, and its error would be shared by a whole row."""
    if not _WITH_STATISTICS.isdisjoint(ops) and not tensor.requires_grad:
        return True
    return not tensor.is_nested and tensor.dim() > 1 and tensor.shape[-1] == 1


def is_in_norm(ops: list[str]) -> bool:
    return bool(ops) and ops[-1] in _NORMS


def running_node(saved: torch.Tensor) -> Any:
    """None unless this is a result of the op that is saving it."""
    node: Any = saved.grad_fn
    is_latest = node is not None and node._sequence_nr() == _get_sequence_nr() - 1
    return node if is_latest else None


def is_infinite_norm(saved: torch.Tensor) -> bool | None:
    """None unless this is the running norm's result, which it saves last and which tells."""
    if (node := running_node(saved)) is None:
        return None
    order = getattr(node, "_saved_ord", getattr(node, "_saved_p", None))
    return order is not None and math.isinf(order)


# For each compiled graph, the shapes of its delicate tensors, with None for a size that varies.
_shapes: weakref.WeakKeyDictionary[type, list[list[int | None]] | None] = (
    weakref.WeakKeyDictionary()
)


def _is_delicate_in_compiled_graph(tensor: torch.Tensor) -> bool:
    """Its ops have been fused away, so this reads its backward graph. True if that is unknown."""
    frame: FrameType | None = sys._getframe(1)
    # AOTAutograd's make_boxed_func() calls the Function's apply, which may have no frame.
    while frame is not None and frame.f_globals.get("__name__") != _BOXING_MODULE:
        frame = frame.f_back
    function = getattr(frame.f_locals.get("f"), "__self__", None) if frame else None
    if not isinstance(function, type):
        return True
    if function not in _shapes:
        _shapes[function] = _delicate_shapes(getattr(function, "_lazy_backward_info", None))
    shapes = _shapes[function]
    return shapes is None or any(
        len(shape) == tensor.dim()
        and all(size in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True))
        for shape in shapes
    )


def _delicate_shapes(backward: Any) -> list[list[int | None]] | None:
    if hasattr(backward, "bw_module_fn"):  # It came from the compiler's cache.
        module = backward.bw_module_fn()
    elif (module := getattr(backward, "bw_module", None)) is None:
        return None
    values = [node.meta.get("val") for node in _delicate_inputs(module.graph)]
    if any(value is None for value in values):
        return None
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return [[size if isinstance(size, int) else None for size in t.shape] for t in tensors]


def _is_difference(node: torch.fx.Node) -> bool:
    aten = torch.ops.aten
    if node.target in (aten.alias.default, torch.ops.prims.convert_element_type.default):
        return _is_difference(node.all_input_nodes[0])
    return node.target is aten.sub.Tensor


def _delicate_inputs(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    aten, feeding = torch.ops.aten, set[torch.fx.Node]()
    for node in reversed(graph.nodes):
        inputs = node.all_input_nodes
        if (
            node in feeding
            or node.target in (aten.eq.Tensor, aten.ne.Tensor)
            or (node.target is aten.exp.default and _is_difference(inputs[0]))
        ):
            feeding.update(inputs)
        elif isinstance(node.target, torch._ops.OpOverload):
            name = node.target.name().partition(".")[0]
            if name.startswith(_TOOLKIT) or name.endswith(("dist_backward", "reduce_backward")):
                # Not the gradient that it is given, which depends on all the later layers.
                feeding.update(source for source in inputs if source.op == "placeholder")
        if node in feeding and node.op == "placeholder":
            yield node
