"""What an overload leaves to the device, when it is called directly."""

import re
from typing import Any

import torch

from torch_mydev._kernels.schemas import Op
from torch_mydev.conformance._judging.trees import tensors_in


def _names(text: str) -> re.Pattern[str]:
    return re.compile("|".join(text.split()))


_UNDEFINED = _names(r"""
    _?(new_)?empty.* _?resize.* _efficientzerotensor _fused_sdp_choice
    _sparse_compressed_tensor_with_dims
""")
# Their other results are for their own backward, in any form that it likes.
_FIRST_ONLY = _names(r"""
    _?embedding_bag(_forward_only)? _ctc_loss log_sigmoid_forward _?native_batch_norm(_legit.*)?
    _batch_norm_(no_update|with_update.*|impl_index) multilabel_margin_loss_forward _linalg_det
    _linalg_solve_ex _weight_norm_interface _fused_rms_norm
    _?unique(2|_dim|_consecutive|_dim_consecutive) nll_loss(2d)?_forward
    _native_multi_head_attention linalg_lstsq sort topk kthvalue (nan)?median mode
""")
# Each vector's sign, and the order of eigenvalues, is free. The `ops` suite judges the rest.
_FREE_SIGNS = _names(r"_?linalg_(svd|eigh|qr) svd qr")
_FREE_ORDER = _names(r"_?linalg_eig(vals)?")
_ON_THE_HOST = _names(r"""
    _shape_as_tensor _nested_tensor_(size|storage_offsets|strides)
    _(pack_padded|pad_packed)_sequence
""")
_NOT_PORTABLE = {
    "it is about a stream or the host, and the runtime suite has those": _names("""
        record_stream _?pin_memory _to_cpu get_device _version from_file
    """),
    "quantized tensors are not tested": _names("""
        (de)?quantize(d_.*|_per_.*)? q_.* qscheme int_repr .*_quantized(_tensor)?
    """),
    "it belongs to one backend's own path": _names("""
        _?(slow|thnn)_conv.* _convolution_double_backward convolution_(backward_)?overrideable
    """),
}


def why_not_portable(op: Op) -> str | None:
    return next((why for why, names in _NOT_PORTABLE.items() if _is(names, op)), None)


def may_be_on_the_host(op: Op) -> bool:
    return any(_is(names, op) for names in (_ON_THE_HOST, _FREE_SIGNS, _FREE_ORDER))


def has_undefined_values(op: Op) -> bool:
    return _is(_UNDEFINED, op)


def settled(op: Op, results: Any, inputs: list[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
    """What all devices agree on, of the results and of the tensors that were passed."""
    tensors = tensors_in(results)
    others = [tensor for tensor in inputs if not any(tensor is result for result in tensors)]
    if _is(_FREE_ORDER, op):
        return tensors[0].cpu().abs().sort().values, others
    if _is(_FREE_SIGNS, op):
        return [tensor.cpu().abs() for tensor in tensors if tensor.dim() < 2] + [
            tensor.shape for tensor in tensors
        ], others
    if _is(_FIRST_ONLY, op):
        return tensors[:1], others
    return results, inputs


def _is(names: re.Pattern[str], op: Op) -> bool:
    return names.fullmatch(op.overloadpacket.__name__) is not None
