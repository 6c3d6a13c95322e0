"""What the database does not say of its entries, and the derived samples must know."""

import re

from torch.testing._internal.opinfo.core import BinaryUfuncInfo, OpInfo, UnaryUfuncInfo

from torch_mydev.conformance._inputs.filling import Fill

# Other ops may lay their results out as they like, unless they are given a memory format.
PROMISE_STRIDES = {
    "as_strided",
    "contiguous",
    "empty_permuted",
    "empty_strided",
    "new_empty_strided",
}


def _names(text: str) -> re.Pattern[str]:
    """Patterns, each for the whole of a name, less any `nn.functional.` or `masked.` before it."""
    return re.compile(rf"(nn\.functional\.|masked\.)?({'|'.join(text.split())})")


_ALSO_ELEMENTWISE = _names("gelu hardswish leaky_relu logaddexp2")
_MATRICES = _names(r"""
    linalg\.(?!cross|diagonal|vecdot|multi_dot|vander|vector_norm|norm|matrix_norm).*
    cholesky.* geqrf lu lu_.* qr ormqr svd.* pca_lowrank pinverse logdet triangular_solve matrix_exp
""")
_SLIDING = _names(r"conv.* .*pool.* unfold.* i?stft local_response_norm")
_ALSO_ON_IMAGES = _names("pad interpolate upsample.* grid_sample .*_norm")
_PRODUCTS = _names("mm bmm addmm baddbmm addbmm mv addmv linear")
# No kernel runs forward, whatever the sizes and the values.
_VIEWS = _names(r"""
    atleast_.d broadcast_(to|tensors) (unsafe_)?(chunk|split) [hvd]split tensor_split
    split_with_sizes expand_as view_as(_real|_complex)? reshape_as m?[TH] t movedim unflatten
    (un)?squeeze meshgrid linalg\.diagonal unbind real imag positive resolve_(conj|neg)
""")
_FILLS = {
    Fill.MATRICES: _MATRICES,
    Fill.FACTORS: _names(r"prod cumprod linalg\.vander"),
    Fill.ONE_ZERO: _names("all"),
    Fill.ONE_NONZERO: _names("any"),
}
# One kernel does work for each pair of elements, which no result shows.
_QUADRATIC = _names(r"""
    isin multilabel_margin_loss scaled_dot_product_attention multi_head_attention_forward ctc_loss
    unique.* linalg\.(matrix_)?norm norm diff bilinear histogramdd cumprod
""")
# Few ops can be afforded at 2^24 elements. These count or number what they go through.
_COUNTING = re.compile(
    "sum|mean|var|amax|argmax|argmin|max|any|all|count_nonzero|nonzero|sort|topk|cumsum|cummax|median"
    "|softmax|native_layer_norm|masked_select|index_select|flip|arange|linalg.vector_norm"
)
# Their other arguments only fit the very sizes and values that they come with.
_FIXED = _names(r"""
    as_strided.* max_unpool.* _segment_reduce combinations linalg\.(ldl_solve|tensor.*) .*empty.*
    resize_.* jiterator.* torch\._scaled_mm.* torch\.ops\.aten\._\w+_attention_forward sparse\..*
    _unsafe_masked.* broadcast_shapes item (svd|pca)_lowrank linalg\.(lstsq|householder_product)
    ormqr lu_unpack
""")
# IEEE 754 or C says what they give for every input, with the sign of a zero.
_STANDARD = _names("""
    abs neg positive add sub mul div true_divide reciprocal sqrt rsqrt copysign ceil floor trunc
    round fmod nextafter hypot pow atan2 a?(sin|cos|tan)h? exp exp2 expm1 log log2 log10 log1p erf
    erfc signbit isnan isinf isfinite eq ne lt le gt ge float double half bfloat16
""")
# They move or choose values, or round them in the one right way.
_EXACT = _names(r"""
    neg ceil floor trunc round copysign nextafter relu6? threshold hardtanh clamp(_min|_max)? where
    f?max f?min a(max|min|minmax) maximum minimum cumm(ax|in) m?sort topk kthvalue (nan)?median mode
    clone contiguous cat [hvd]?stack flip.* roll rot90 repeat.* tile tri[lu] diag(_embed|flat)? pad
    constant_pad_nd gather take.* index_(select|copy|fill) masked_(fill|select|scatter) __getitem__
    .*_scatter .*_copy (adaptive_)?max_pool.d pixel_.* channel_shuffle unfold fill full.* unique.*
    float double half bfloat16
""")
# A NaN or an infinity may reach more or fewer elements, by the algorithm.
_SMEARING = _names(r"""
    fft\..* i?stft interpolate upsample.* _upsample.* grid_sample.* cdist histogram.* histc unique.*
    cov corrcoef linalg\.(matrix_)?norm norm multi_head.* conv_transpose.* fractional_max_pool.*
    ctc_loss linear_cross_entropy mode isin multilabel_margin_loss embedding.*
""")
# They work along `dim`, or on each element, whatever other dimensions there are.
_OF_ANY_RANK = _names(r"""
    (nan)?(sum|mean|median) prod (var|std)(_mean)? a?(max|min) aminmax arg(max|min|sort) any all
    sort logsumexp count_nonzero cum.* logcumsumexp (log_)?softmax cat stack flip gather
    scatter(_add)? index_(select|add|copy) masked_(fill|select) nonzero where clamp lerp tri[lu]
    clone matmul
""")
# For some empty inputs, the CPU crashes, or returns a wrong shape or unwritten memory.
_MISHANDLE_EMPTY = _names("multi(label)?_margin_loss embedding_bag ctc_loss pdist pixel_.*")
# The last number among their arguments goes into the result.
_TAKE_A_VALUE = _names(r"""
    fill full full_like new_full masked_fill index_fill scalar_tensor constant_pad_nd pad scatter
""")


def is_elementwise(op: OpInfo) -> bool:
    if op.name == "nn.functional.prelu":
        return False
    return isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo) or _is(_ALSO_ELEMENTWISE, op)


def takes_matrices(op: OpInfo) -> bool:
    return _is(_MATRICES, op)


def slides(op: OpInfo) -> bool:
    return _is(_SLIDING, op)


def fill_of(op: OpInfo) -> Fill:
    if op.variant_test_name == "prod":
        return Fill.FACTORS
    return next((fill for fill, names in _FILLS.items() if _is(names, op)), Fill.FREE)


def is_quadratic(op: OpInfo) -> bool:
    return _is(_QUADRATIC, op)


def counts(op: OpInfo) -> bool:
    return _is(_COUNTING, op) and not is_elementwise(op)


def is_view(op: OpInfo) -> bool:
    return _is(_VIEWS, op)


def multiplies_matrices(op: OpInfo) -> bool:
    return _is(_PRODUCTS, op)


def joins(op: OpInfo) -> bool:
    return op.name in ("cat", "stack")


def takes_images(op: OpInfo) -> bool:
    return slides(op) or _is(_ALSO_ON_IMAGES, op)


def is_fixed(op: OpInfo) -> bool:
    return _is(_FIXED, op) or op.variant_test_name in ("singular", "subgradients_at_zero")


def is_standard(op: OpInfo) -> bool:
    return _is(_STANDARD, op) and op.variant_test_name in ("", "no_rounding_mode")


def is_exact(op: OpInfo) -> bool:
    return _is(_EXACT, op) and not op.variant_test_name.startswith("decimals")


def smears(op: OpInfo) -> bool:
    return _is(_SMEARING, op) or takes_matrices(op)


def skips_terms(op: OpInfo) -> bool:
    """Whether a kernel may leave out a product with padding, or with what is masked."""
    return "conv" in op.name or "attention" in op.name


def takes_any_rank(op: OpInfo) -> bool:
    return is_elementwise(op) or _is(_OF_ANY_RANK, op)


def mishandles_empty(op: OpInfo) -> bool:
    return _is(_MISHANDLE_EMPTY, op)


def normalises(op: OpInfo) -> bool:
    return re.search("(batch|group|instance|layer)_norm", op.name) is not None


def sums(op: OpInfo) -> bool:
    return not is_elementwise(op) and op.name not in ("lerp", "addcmul", "addcdiv")


def takes_a_value(op: OpInfo) -> bool:
    return _is(_TAKE_A_VALUE, op)


def _is(names: re.Pattern[str], op: OpInfo) -> bool:
    return names.fullmatch(op.name) is not None
