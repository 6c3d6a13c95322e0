"""Calls that no entry of `op_db` makes. Their relatives and their backward follow from them."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

aten: Any = torch.ops.aten
Example = Callable[[], Any]


def x(*shape: int) -> Tensor:
    return torch.randn(shape or (4, 6)).requires_grad_()


def positive(*shape: int) -> Tensor:
    return torch.rand(shape or (4, 6)) + 0.5


def whole(*shape: int, below: int = 4) -> Tensor:
    return torch.randint(below, shape or (4, 6))


def each(names: str, arguments: Callable[[], tuple[Any, ...]], **options: Any) -> Iterator[Example]:
    """Those of the ops that this release of torch has, each with fresh arguments."""
    for name in names.split():
        yield partial(lambda name: _find(name)(*arguments(), **options), name)


def _find(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload) if overload else getattr(aten, packet)


def examples() -> Iterator[Example]:
    for topic in (_tensors, _factories, _layers, _recurrent, _training, _quantization):
        yield from topic()


def _tensors() -> Iterator[Example]:
    yield from each("__lshift__ __rshift__ __xor__", lambda: (whole(), whole()))
    yield from each(
        """_cast_Byte _cast_Char _cast_Double _cast_Float _cast_Half _cast_Int _cast_Long
        _cast_Short _neg_view _lazy_clone lift _debug_has_internal_overlap _shape_as_tensor
        norm_except_dim _saturate_weight_to_fp16 _is_zerotensor nuclear_norm poisson _standard_gamma
        _sample_dirichlet rand_like randn_like _choose_qparams_per_tensor""",
        lambda: (positive(),),
    )
    yield from each("_is_all_true _is_any_true", lambda: (whole().bool(),))
    yield from each("_assert_async", lambda: (positive(1),))
    yield from each("_assert_async.msg", lambda: (positive(1), "it holds"))
    yield from each("_functional_assert_async.msg", lambda: (positive(1), "it holds", positive(1)))
    yield from each(
        """_add_relu _standard_gamma_grad binomial is_same_size is_set_to _has_same_storage_numel
        _has_compatible_shallow_copy_type to.other infinitely_differentiable_gelu_backward
        _new_zeros_with_same_feature_meta""",
        lambda: (positive(), positive()),
    )
    yield from each("_dirichlet_grad", lambda: (positive() / 2, positive(), positive() + 2))
    yield from each("_dim_arange _fw_primal fill_diagonal_ _unpack_dual", lambda: (positive(), 0))
    yield from each("_autocast_to_full_precision", lambda: (positive(), False, False))
    yield from each(
        "_autocast_to_reduced_precision", lambda: (positive(), False, False, torch.half, torch.half)
    )
    yield from each("data requires_grad_ set_", lambda: (positive(),))
    yield from each("set_.source_Tensor set_data", lambda: (positive(3), positive()))
    yield from each(
        "set_.source_Tensor_storage_offset", lambda: (positive(3), positive(), 1, [2, 3])
    )
    yield from each("_assert_tensor_metadata", lambda: (positive(), [4, 6], [6, 1], torch.float32))
    yield from each("_fw_primal_copy", lambda: (positive(), 0))
    yield from each("_reshape_from_tensor", lambda: (positive(), torch.tensor([6, 4])))
    yield from each("_reshape_alias", lambda: (positive(), [6, 4], [4, 1]))
    yield from each("view.dtype", lambda: (positive(), torch.int32))
    yield from each("split.sizes", lambda: (x(), [1, 3]))
    yield from each("slice_inverse", lambda: ((base := positive())[1:3], base, 0, 1, 3))
    yield from each("float_power_", lambda: (positive().double(), positive().double()))
    yield from each("_compute_linear_combination", lambda: (positive(), positive(3, 4)))
    yield from each("_int_mm", lambda: (whole(24, 8).char(), whole(8, 16).char()))
    yield from each("_addmm_activation", lambda: (positive(4, 4), positive(), -positive(6, 4)))
    yield from each("chain_matmul", lambda: ([positive(), positive(6, 3), positive(3, 2)],))
    yield from each("matrix_exp_backward", lambda: (positive(3, 3), positive(3, 3)))
    yield from each("linalg_cond.p_str", lambda: (positive(3, 3) + torch.eye(3), "fro"))
    yield from each("linalg__powsum", lambda: (positive(), 2))
    yield from each("_foreach_powsum", lambda: ([positive(), positive(3)], 2))
    yield from each("frobenius_norm nuclear_norm", lambda: (positive(), [0, 1]))
    yield from each("norm", lambda: (positive(), 3), dtype=torch.float32)
    yield from each("norm", lambda: (positive(), 3, [1], False), dtype=torch.float32)
    yield from each("scatter", lambda: (positive(), 0, whole(), positive()), reduce="add")
    yield from each("gather", lambda: (x(), 0, whole()), sparse_grad=True)
    yield from each("unique_dim_consecutive", lambda: (whole(9, 1), 0))
    yield from each("histogramdd.int_bins", lambda: (positive(9, 2), 3))
    yield from each("gradient.tensorarrayint", lambda: (positive(5),), spacing=[torch.arange(5.0)])
    yield from each("flatten_dense_tensors pad_sequence", lambda: ([positive(), positive(2, 6)],))
    yield from each("unflatten_dense_tensors", lambda: (positive(27), [positive(), positive(3)]))
    yield from each("_rowwise_prune", lambda: (positive(), whole(4).bool(), torch.int32))
    yield from each(
        "_foreach_addcmul.Tensor _foreach_addcdiv.Tensor",
        lambda: (*([positive(), positive(3)] for _ in range(3)), positive(2)),
    )


def _factories() -> Iterator[Example]:
    windows = "bartlett_window blackman_window hamming_window hann_window kaiser_window"
    yield from each(f"{windows} fft_fftfreq fft_rfftfreq randperm", lambda: (9,))
    yield from each("range.step", lambda: (1, 9, 2))
    yield from each("rand randn", lambda: ([4, 6],), generator=None)
    yield from each("randint", lambda: (2, 90, [4, 6]), generator=None)
    yield from each("random_", lambda: (whole(), 2, 90))


def _layers() -> Iterator[Example]:
    images = partial(x, 2, 4, 6, 5)
    for mode in ("bilinear", "bicubic", "lanczos"):
        yield lambda mode=mode: F.interpolate(images(), (4, 3), mode=mode, antialias=True)  # type: ignore[misc]
    yield lambda: F.fold(x(2, 8, 6), (3, 4), 2)
    yield lambda: F.affine_grid(x(2, 2, 3), [2, 1, 4, 5], align_corners=False)
    yield lambda: F.embedding(whole(), x(), sparse=True)
    yield lambda: F.embedding_bag(whole(), x(), mode="sum", per_sample_weights=x())
    yield lambda: F.embedding_bag(whole(), x(), mode="sum", sparse=True)
    yield _embedding_bag_backward
    for dims, mode in itertools.product((1, 2, 3), ("reflect", "replicate")):
        yield partial(F.pad, x(2, 3, *[4] * dims), [1, 2] * dims, mode)
    yield from each(
        "batch_norm_backward",
        lambda: (
            *(positive(), positive(), *(positive(6) for _ in range(5))),
            *(True, 1e-5, [True] * 3, torch.empty(1, dtype=torch.uint8)),
        ),
    )
    yield from each("_fused_sdp_choice", lambda: tuple(positive(1, 2, 3, 8) for _ in range(3)))
    yield from each("_grouped_mm", lambda: (positive(2, 4, 8), positive(2, 8, 8)))
    yield from each("embedding_renorm_", lambda: (positive(), whole(3), 1.0, 2.0))
    yield from each("_pad_circular", lambda: (images(), [1, 2, 1, 1]))
    yield from each("_pad_enum", lambda: (images(), [1, 2, 1, 1], 0))
    yield from each("native_channel_shuffle", lambda: (positive(2, 4, 3), 2))
    yield from each("native_dropout", lambda: (positive(), 0.3, True))
    yield from each("conv_tbc", lambda: (x(7, 2, 3), x(2, 3, 4), x(4)))
    yield from each("_weight_norm", lambda: (x(), x(4, 1), 0))
    yield from each(
        "_weight_norm_differentiable_backward", lambda: (x(), x(), x(4, 1), positive(4, 1), 0)
    )
    yield from each("glu_jvp", lambda: (positive(4, 3), positive(), positive(), 1))
    yield from each("glu_backward_jvp", lambda: (*(positive(4, n) for n in (6, 3, 6, 3, 6)), 1))
    yield from each("_masked_softmax", lambda: (x(), torch.arange(24).view(4, 6) % 3 == 1, 1, 2))
    yield from each("_grid_sampler_2d_cpu_fallback", lambda: (images(), x(2, 3, 3, 2), 0, 0, True))
    yield from each("batch_norm_update_stats", lambda: (positive(), positive(6), positive(6), 0.1))
    yield from each(
        "_batch_norm_no_update _native_batch_norm_legit_no_training",
        lambda: (x(), x(6), x(6), positive(6), positive(6), 0.1, 1e-5),
    )
    scores = lambda: (x(9, 2, 5).log_softmax(2), whole(2, 3) + 1)  # noqa: E731
    yield from each("ctc_loss _ctc_loss", lambda: (*scores(), [9, 8], [3, 2]))
    yield from each(
        "ctc_loss _ctc_loss", lambda: (*scores(), torch.tensor([9, 8]), torch.tensor([3, 2]))
    )
    yield from each("_transform_bias_rescale_qkv", lambda: (positive(2, 3, 24), positive(24), 2))
    layer = partial(nn.TransformerEncoderLayer, 8, 2, 16, batch_first=True)
    yield partial(_fused_attention, layer)


def _embedding_bag_backward() -> None:
    """Two bags of three, summed."""
    indices, starts, bags = whole(6), torch.tensor([0, 3]), torch.arange(6) // 3
    grad, sizes = positive(2, 6), torch.tensor([3, 3])
    aten._embedding_bag_dense_backward(grad, indices, bags, sizes, sizes, 4, False, 0, None)
    aten._embedding_bag_sparse_backward(grad, indices, starts, bags, sizes, 4, False, 0, None)
    aten._embedding_bag_per_sample_weights_backward(grad, positive(), indices, starts, bags, 0)


def _fused_attention(make: Callable[[], Any]) -> Any:
    """A module takes this path only where no mode watches."""
    layer, source = make(), positive(2, 3, 8)
    attention = (*layer.self_attn.parameters(),)
    norms = (*layer.norm1.parameters(), *layer.norm2.parameters())
    linears = (*layer.linear1.parameters(), *layer.linear2.parameters())
    with torch.no_grad():
        aten._native_multi_head_attention(source, source, source, 8, 2, *attention)
        options = (True, False, 1e-5)
        return aten._transformer_encoder_layer_fwd(
            source, 8, 2, *attention, *options, *norms, *linears
        )


def _recurrent() -> Iterator[Example]:
    def packed() -> Any:
        return nn.utils.rnn.pack_padded_sequence(x(5, 2, 3), [5, 3])

    for kind in (nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")):
        yield partial(lambda kind: kind(3, 4)(x(5, 2, 3)), kind)
        yield partial(
            lambda kind: nn.utils.rnn.pad_packed_sequence(kind(3, 4)(packed())[0])[0], kind
        )
    for cell in (nn.LSTMCell, nn.GRUCell, nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu")):
        yield partial(lambda cell: cell(3, 4)(x(2, 3)), cell)
    yield from each(
        "_thnn_differentiable_gru_cell_backward",
        lambda: (positive(2, 4), positive(2, 12), positive(2, 12), positive(2, 4), None, None),
    )
    yield from each(
        "_thnn_differentiable_lstm_cell_backward",
        lambda: (
            *(positive(2, n) for n in (4, 4, 16, 16)),
            None,
            None,
            positive(2, 4),
            positive(2, 4),
        ),
    )


def _training() -> Iterator[Example]:
    def step(kind: Any, **options: Any) -> None:
        weights = [positive(), positive(3)]
        optimizer = kind(weights, fused=True, **options)
        for _ in range(2):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()

    yield partial(step, torch.optim.SGD, momentum=0.9)
    for kind in (torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad):
        yield partial(step, kind)
    yield from each(
        "_amp_foreach_non_finite_check_and_unscale_",
        lambda: ([positive(), positive(3) / 0], torch.zeros(1), positive(1)),
    )
    yield from each(
        "_amp_update_scale_", lambda: (positive(1), whole(1).int(), torch.ones(1), 2.0, 0.5, 100)
    )


def _quantization() -> Iterator[Example]:
    """That which stays in floating point."""
    zeros = partial(torch.zeros, dtype=torch.int32)
    yield from each("fake_quantize_per_tensor_affine", lambda: (x(), 0.125, 3, 0, 15))
    yield from each("fake_quantize_per_tensor_affine", lambda: (x(), positive(1), zeros(1), 0, 15))
    yield from each(
        "fake_quantize_per_channel_affine", lambda: (x(), positive(4), zeros(4), 0, 0, 15)
    )
    scales = lambda n: (positive(n).requires_grad_(), torch.ones(n, requires_grad=True))  # noqa: E731
    yield from each("_fake_quantize_learnable_per_tensor_affine", lambda: (x(), *scales(1), 0, 15))
    yield from each(
        "_fake_quantize_learnable_per_channel_affine", lambda: (x(), *scales(4), 0, 0, 15)
    )
    yield from each(
        "fused_moving_avg_obs_fake_quant",
        lambda: (
            *(x(), torch.ones(1).long(), torch.ones(1).long(), -positive(1), positive(1)),
            *(positive(1), zeros(1), 0.1, 0, 255, 0),
        ),
    )
    yield from each(
        "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
        lambda: (x(), positive(1), zeros(1), torch.ones(1).long(), 0, 15),
    )
    yield from each("choose_qparams_optimized", lambda: (positive(24), 24, 20, 0.16, 4))
    yield from each(
        "_weight_int8pack_mm", lambda: (positive(4, 32), whole(8, 32).char(), positive(8))
    )
    narrow = lambda: positive(16, 16).to(torch.float8_e4m3fn)  # noqa: E731
    yield from each(
        "_scaled_mm",
        lambda: (narrow(), narrow().T, positive(1), positive(1)),
        out_dtype=torch.float,
    )
