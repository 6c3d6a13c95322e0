import gc

import pytest
import torch

from support import assert_matches, assert_same_as_cpu, has_mapping, launches


def test_op_reaches_its_cpu_kernel_in_one_launch_and_no_copy():
    x = torch.ones(4, 4, device="mydev")
    with launches() as names:
        torch.layer_norm(x + x, (4,))
    if not has_mapping():
        assert "Memcpy DtoH" in names
        names = [name for name in names if not name.startswith("Memcpy")]
    assert names == ["aten::add.Tensor", "aten::native_layer_norm"]


def test_out_is_resized_and_its_views_follow():
    out = torch.zeros(2, device="mydev")
    view = out[:]
    assert torch.arange(1.0, 5001.0, out=out.resize_(0)) is out
    assert (out.shape, view.tolist(), out[-1].item()) == ((5000,), [1, 2], 5000)


def test_out_takes_the_strides_that_the_kernel_gives_it():
    def decompose(a):
        return tuple(torch.linalg.qr(a, out=(a.new_empty(0), a.new_empty(0))))

    assert_same_as_cpu(decompose, torch.randn(4, 3), check_stride=True)


def test_strided_out_leaves_its_gaps_alone():
    def into_gaps(x, out):
        torch.sin(x, out=out[1::2])
        return out

    assert_same_as_cpu(into_gaps, torch.randn(4), torch.ones(8))


def test_overlap_between_arguments_is_seen():
    x = torch.arange(6.0, device="mydev")
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    with pytest.raises(RuntimeError, match="single memory location"):
        x.put_(torch.arange(6, device="mydev"), x)
    assert x.mul_(x).tolist() == [0, 1, 4, 9, 16, 25]


def test_lazy_conjugate_reaches_kernels_that_take_it():
    z = torch.randn(3, 3, dtype=torch.complex64, requires_grad=True)
    assert_same_as_cpu(lambda z: (z.mH @ z, torch.vdot(z[0].conj(), z[1])), z)


def test_long_list_with_repeats():
    assert_same_as_cpu(lambda x: torch.cat([*x, *x, x[0]]), torch.randn(500, 2, requires_grad=True))


def test_failed_op_leaks_nothing():
    x = -torch.eye(50, device="mydev")
    gc.collect()
    before = torch.accelerator.memory_allocated()
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.cholesky(x)
    with pytest.raises(IndexError):
        x[torch.tensor([50])]
    assert torch.accelerator.memory_allocated() == before


def test_cpu_autocast_does_not_reach_device_tensors():
    x, weight = torch.randn(1, 2, 5, 5).mydev(), torch.randn(2, 2, 3, 3).mydev()
    expected = torch.conv2d(x, weight)
    with torch.autocast("cpu"):
        assert torch.equal(torch.conv2d(x, weight), expected)


def test_inference_mode_leaves_later_calls_alone():
    x = torch.ones(2, device="mydev")
    with torch.inference_mode():
        assert (x + x).is_inference()
    assert not (x + x).is_inference()
    assert x.cumsum_(0)._version == 1


@pytest.mark.filterwarnings("ignore")
def test_quantized_results_raise():
    with pytest.raises(NotImplementedError, match="no quantized"):
        torch.quantize_per_tensor(torch.ones(2, device="mydev"), 1, 0, torch.qint8)


@pytest.fixture
def define():
    library = torch.library.Library("other", "FRAGMENT")

    def define(schema, kernel, key="CPU"):
        name = library.define(schema)
        library.impl(name, kernel, key)
        return getattr(torch.ops.other, name)

    yield define
    library._destroy()


def test_custom_op_with_autograd():
    @torch.library.custom_op("custom::sine", mutates_args=(), device_types="cpu")
    def sine(x: torch.Tensor) -> torch.Tensor:
        import numpy

        return torch.from_numpy(numpy.sin(x.numpy()))

    sine.register_autograd(
        lambda ctx, grad: grad * ctx.saved_tensors[0].cos(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    assert_same_as_cpu(sine, torch.randn(5, requires_grad=True))


def test_custom_op_with_lists_and_mutation(define):
    def kernel(totals, parts):
        for total, part in zip(totals, parts, strict=True):
            total.add_(1 if part is None else part)
        both = torch.stack(totals)
        return [both[0], both[1]], len(parts)

    op = define("accumulate(Tensor(a!)[] totals, Tensor?[] parts) -> (Tensor[], int)", kernel)
    totals = [torch.zeros(2, device="mydev") for _ in range(2)]
    rows, count = op(totals, [torch.full((2,), 3.0, device="mydev"), None])
    assert [t.tolist() for t in totals + rows] == [[3, 3], [1, 1]] * 2
    assert count == 2
    assert rows[0].untyped_storage() is rows[1].untyped_storage()


def test_custom_op_that_returns_a_view(define):
    op = define("tail(Tensor(a) x) -> Tensor(a)", lambda x: x[1:])
    x = torch.zeros(3, device="mydev")
    op(x).fill_(1)
    assert x.tolist() == [0, 1, 1]


def test_library_may_keep_arguments_results_and_scratch_past_the_call(define):
    kept = []

    def kernel(x):
        kept.extend([x, x * 2, x * 3])
        return kept[-1]

    op = define("keep(Tensor x) -> Tensor", kernel)
    gc.collect()
    before = torch.accelerator.memory_allocated()
    assert_matches(op(torch.ones(100, device="mydev")), torch.full((100,), 3.0))
    assert all(t.eq(9).all() for t in [torch.full((100,), 9.0, device="mydev") for _ in range(8)])
    assert [t.mean().item() for t in kept] == [1, 2, 3]
    kept.clear()
    assert torch.accelerator.memory_allocated() == before


def test_op_with_no_cpu_kernel_says_so(define):
    op = define("cuda_only(Tensor x) -> Tensor", lambda x: x, "CUDA")
    with pytest.raises(NotImplementedError, match="other::cuda_only is not implemented for mydev"):
        op(torch.ones(1, device="mydev"))


def test_kept_argument_survives_the_resize_of_its_storage(define):
    kept = []
    op = define("keep_input(Tensor x) -> ()", kept.append)
    x = torch.ones(300, device="mydev")
    op(x)
    x.untyped_storage().resize_(0)
    others = [torch.full((300,), 7.0, device="mydev") for _ in range(30)]
    assert (kept[0].mean().item(), others[0][0].item()) == (1, 7)


def test_custom_op_with_dicts_and_tuples(define):
    def kernel(x, named):
        assert named["x"].is_cpu
        return (named["x"] + 1, named["x"] + 2), 3

    op = define("nested(Tensor x, Dict(str, Tensor) named) -> ((Tensor, Tensor), int)", kernel)
    assert_same_as_cpu(lambda x: op(x, {"x": x}), torch.ones(2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.kaiser_window(4, device=x.device),
        lambda x: torch.complex(x, x).conj_physical_(),
        lambda x: tuple(torch.mode(x, 0, out=(x.new_empty(0), x.new_empty(0).long()))),
        lambda x: torch.ops.aten.range.out_(1, 4, out=x),
        lambda x: torch.choose_qparams_optimized(x, 8, 4, 0.1, 8),
        torch._saturate_weight_to_fp16,
    ],
)
def test_composites_that_are_not_device_neutral(op):
    assert_same_as_cpu(
        op,
        torch.arange(8.0).view(2, 4) if op is torch._saturate_weight_to_fp16 else torch.arange(8.0),
    )
