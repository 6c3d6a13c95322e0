import pytest
import torch

from torch_mydev.conformance import reproduce
from torch_mydev.conformance._inputs.layouts import column_major, with_gaps
from torch_mydev.conformance._judging import randomness
from torch_mydev.conformance._judging.moving import Mover
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run, Wrong
from torch_mydev.conformance._judging.tolerances import Tolerance
from torch_mydev.conformance._judging.trials import compare
from torch_mydev.conformance._judging.values import difference
from torch_mydev.conformance._suites import _exact_cuda


def judge(on_cpu, on_device, x, **rules):
    def trial(move):
        yield "values", (on_cpu if move.device.type == "cpu" else on_device)(move(x))

    compare(Run("mydev"), trial, Rules(x.dtype, **rules))


def running_sum(x):
    return sum(x.unbind())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_another_order_of_summing_passes_and_a_lost_term_does_not(dtype):
    x = torch.randn(40, 100).to(dtype)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(running_sum(x.flip(0)), running_sum(x))
    judge(running_sum, lambda x: running_sum(x.flip(0)), x)
    judge(running_sum, lambda x: x.double().sum(0).to(dtype), x)
    with pytest.raises(Wrong):
        judge(running_sum, lambda x: running_sum(x[1:]), x)


def one_after_another(x, dtype):
    terms = x.cpu().numpy().astype(dtype)
    return torch.from_numpy(terms.cumsum(-1, dtype)[:, -1]).to(x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("mean", [0, 0.5])
def test_a_long_sum_may_be_naive_but_not_narrow_or_short(dtype, mean):
    x = (torch.randn(8, 65537) + mean).to(dtype)
    x[:, -1] = 150  # Five units in the last place of a float16 sum.

    def on_cpu(x):
        return x.sum(-1)

    judge(on_cpu, lambda x: one_after_another(x, "float32"), x, sums=True)
    with pytest.raises(Wrong):
        judge(on_cpu, lambda x: one_after_another(x, "float16"), x, sums=True)
    with pytest.raises(Wrong):
        judge(on_cpu, lambda x: x[:, :-1].sum(-1), x, sums=True)


@pytest.mark.parametrize(
    ("rule", "right", "wrong", "x"),
    [
        ("counts_digits", torch.expm1, lambda x: x.exp() - 1, 1e-9),
        ("keeps_signs", torch.neg, lambda x: 0 - x, 0.0),
        ("is_exact", torch.clone, lambda x: x * (1 + 2**-23), 1.0),
    ],
)
def test_what_an_absolute_tolerance_would_hide(rule, right, wrong, x):
    judge(right, wrong, torch.tensor([x]))
    judge(right, right, torch.tensor([x]), **{rule: True})
    with pytest.raises(Wrong):
        judge(right, wrong, torch.tensor([x]), **{rule: True})


def test_what_passes_beside_a_plain_cpu_passes_beside_onednn():
    def rounds_well_with_onednn(x):
        return x.double().sum(0).to(x.dtype) if torch.backends.mkldnn.enabled else running_sum(x)

    judge(rounds_well_with_onednn, running_sum, torch.randn(40, 100).bfloat16())


def test_rounding_of_large_elements_hides_no_error_in_small_ones():
    x = torch.tensor([-3.0, 30.0], dtype=torch.bfloat16)
    with pytest.raises(Wrong, match=r"1 of 2 elements differ; at \[0\]"):
        judge(torch.exp, lambda x: x.exp() + 0.01, x)


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(torch.nan, 1.0), (1.0, torch.nan), (torch.inf, -torch.inf), (2**62 + 1, 2**62), (1j, -1j)],
)
def test_values_that_differ(actual, expected):
    actual, expected = torch.tensor(actual), torch.tensor(expected)
    assert difference(actual, expected, Tolerance().for_dtype(actual.dtype))
    assert not difference(actual, actual.clone(), Tolerance().for_dtype(actual.dtype))


@pytest.mark.parametrize(
    ("draw", "fault"),
    [
        (lambda: torch.randn(50, device="mydev").cpu(), None),
        (lambda: torch.randn(50) * 1.5, "of the values are"),
        (lambda: torch.randn(50) + 0.4, "of the values are"),
        (lambda: (torch.rand(50) - 0.5) * 12**0.5 * 0.8, "of the values are"),
        (lambda: torch.randn(50).index_fill(0, torch.tensor(7), 9), "element 7"),
        (lambda: torch.randn(50, generator=torch.Generator().manual_seed(99)), "every seed"),
    ],
)
def test_distributions_against_a_standard_normal(draw, fault):
    def seeded(function):
        def seed_and_draw(seed):
            if seed is not None:
                torch.manual_seed(seed)
            return [function()]

        return seed_and_draw

    found = randomness.distribution_fault(
        seeded(draw), seeded(lambda: torch.randn(50)), Tolerance()
    )
    assert found is None if fault is None else fault in found


def test_moving_keeps_strides_sharing_and_identity():
    base = torch.arange(12.0).view(3, 4)
    part = base[1:, ::2].requires_grad_()
    whole, moved, again, device = Mover(torch.device("mydev"))([base, part, part, "cpu"])
    assert (moved is again, moved.is_leaf, moved.requires_grad) == (True, True, True)
    assert (moved.stride(), moved.storage_offset(), device.type) == ((4, 2), 4, "mydev")
    whole.neg_()
    assert moved.tolist() == (-part).tolist()


@pytest.mark.parametrize(("lay_out", "strides"), [(with_gaps, (6, 2)), (column_major, (1, 2))])
def test_other_layouts_hold_the_same_values(lay_out, strides):
    x = torch.randn(2, 3)
    assert (lay_out(x).stride(), lay_out(x).tolist()) == (strides, x.tolist())


def test_an_op_that_refuses_everything_does_not_pass_as_raising():
    with pytest.raises(NotImplementedError), Run("cpu").expect_error("it", RuntimeError, "shape"):
        raise NotImplementedError("no kernel")


@pytest.mark.parametrize(
    ("case", "words"), [("add", "is not a case"), ("runtime/copies.item/any", "there is no case")]
)
def test_reproducing_an_unknown_case_raises(case, words):
    with pytest.raises(ValueError, match=words):
        reproduce(case, "mydev")


def test_cuda_is_asked_for_full_precision_only_during_a_case():
    def allowed():
        cublas = torch.backends.cuda.matmul
        return cublas.allow_bf16_reduced_precision_reduction, torch.backends.cudnn.allow_tf32

    with _exact_cuda():
        assert allowed() == (False, False)
    assert allowed() == (True, True)
