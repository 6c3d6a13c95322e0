"""A dtype that the device declares it lacks is no failure, and no place for one to hide."""

import contextlib
import importlib
import types

import pytest
import torch

from support.conformance import BACKENDS, conformance
from torch_mydev.conformance import _suites, reproduce
from torch_mydev.conformance._judging.lacking import lacking_on
from torch_mydev.conformance._judging.outcomes import gradients
from torch_mydev.conformance._judging.run import Declared, Run, Wrong
from torch_mydev.conformance._judging.trials import Kind, Rules, compare
from torch_mydev.conformance._results import Case
from torch_mydev.conformance._suites.errors import check_error


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.syspath_prepend(BACKENDS)
    return importlib.import_module("narrow")


@pytest.fixture
def run(narrow):
    with narrow.only(narrow.FEW):
        made = Run("mydev", quick=True)
        made.lacking = lacking_on(made.device)
        yield made


def judge(run, on_cpu, on_device=None):
    def trial(move):
        x = move(torch.arange(4.0, requires_grad=True))
        result = (on_cpu if x.is_cpu else on_device or on_cpu)(x)
        yield "values", result
        yield "gradients", gradients(result, [x], move)

    return compare(run, trial, Rules(torch.float32))


def through_float64(x):
    return x.double().exp().float()


def float64_in_backward(x, slope=2):
    result = x * slope
    result.register_hook(lambda gradient: gradient.double().float())
    return result


def raising(error):
    def call(*args):
        raise error

    return call


@pytest.mark.parametrize(
    ("case", "dtype"),
    [
        ("ops/add/float64", "float64"),
        ("ops/double/float32", "float64"),
        ("ops/fft.rfft/float32", "complex64"),
        ("ops/linalg.pinv/float32", "float64"),  # Only inside a composite kernel of torch's.
        ("runtime/autocast.grad_scaler/any", "float64"),
        ("runtime/copies.conjugate_and_negative_bits/any", "complex64"),
    ],
)
def test_a_case_with_nothing_else_to_compare_is_declared(run, case, dtype):
    with pytest.raises(Declared, match=f"mydev:0 lacks {dtype}$"):
        reproduce(case, "mydev")


@pytest.mark.parametrize(
    "case",
    [
        "ops/linalg.matrix_rank/float32",
        "ops/gather@errors/any",
        "runtime/copies.conversion/float32",
        "runtime/copies.between_devices/any",
    ],
)
def test_the_other_samples_are_still_graded(run, case):
    with contextlib.suppress(Declared):  # pytest would take it for a skip.
        _suites.check(Case.parse(case), run)
    assert run.compared > 0
    assert run.missed


@pytest.mark.parametrize("dtypes", [{torch.float32}, {torch.float32, torch.uint8}, {torch.int8}])
def test_the_runtime_suite_needs_no_dtype_that_it_does_not_name(narrow, dtypes):
    with narrow.only(dtypes):
        for case in _suites.cases_of("runtime", ["float32"], quick=True):
            with contextlib.suppress(Declared):
                reproduce(str(case), "mydev")


def test_the_wider_reference_stays_on_the_cpu(narrow):
    x = torch.randn(40, 100).half()

    def trial(move):
        yield "values", sum(move(x if move.device.type == "cpu" else x.flip(0)).unbind())

    with narrow.only({torch.float16}):
        run = Run("mydev")
        run.lacking = lacking_on(run.device)
        assert (compare(run, trial, Rules(x.dtype)), run.missed) == (Kind.DETERMINED, set())


@pytest.mark.parametrize("capability", [raising(RuntimeError()), lambda _: {}, "not callable"])
def test_a_refusal_that_was_not_declared_is_a_failure(narrow, capability):
    with narrow.only(narrow.FEW, capability), pytest.raises(TypeError, match="float64"):
        reproduce("runtime/copies.item/float64", "mydev")


def test_a_sample_with_a_lacking_result_does_not_run(run):
    assert judge(run, torch.Tensor.double, raising(SystemError())) == Kind.DECLARED


@pytest.mark.parametrize("on_device", [None, raising(RuntimeError("not implemented for 'Double'"))])
def test_a_dtype_that_the_cpu_makes_on_the_way_may_be_refused(run, on_device):
    assert judge(run, through_float64, on_device) == Kind.DECLARED
    assert (run.compared, run.missed) == (0, {torch.float64})


def test_a_device_that_does_without_that_dtype_is_graded(run):
    assert judge(run, through_float64, torch.exp) == Kind.DETERMINED
    with pytest.raises(Wrong):
        judge(run, through_float64, torch.expm1)


def test_values_are_graded_if_only_backward_needs_the_dtype(run):
    judge(run, float64_in_backward)
    assert (run.compared, run.missed) == (1, {torch.float64})
    with pytest.raises(Wrong):
        judge(run, float64_in_backward, lambda x: float64_in_backward(x, slope=3))


@pytest.mark.parametrize(
    ("on_cpu", "on_device", "words"),
    [
        (torch.exp, through_float64, "float64"),
        (float64_in_backward, lambda x: x.double().float() * 2, "float64"),
        (through_float64, lambda x: x.half().float(), "float16"),
        (through_float64, raising(NotImplementedError("no exp")), "no exp"),
        (through_float64, raising(RuntimeError("DMA fault in float64 emulation")), "DMA"),
    ],
    ids=["of its own accord", "in another step", "another dtype", "a missing op", "no refusal"],
)
def test_other_errors_are_still_failures(run, on_cpu, on_device, words):
    with pytest.raises((TypeError, RuntimeError), match=words):
        judge(run, on_cpu, on_device)
    assert (run.check, run.missed) == ("values", set())


def test_an_input_that_must_raise_is_excused_only_on_the_cpus_evidence(run):
    error = types.SimpleNamespace(error_type=RuntimeError, error_regex="invalid for input")
    given = (torch.ones(4, device="mydev"),)
    with pytest.raises(TypeError, match="float64"):
        check_error(run, error, given, lambda x: (x if x.is_cpu else x.double()).view(3))
    check_error(run, error, given, lambda x: x.double().view(3))
    assert (run.compared, run.missed) == (0, {torch.float64})


HALVES_ONLY = """
import torch, toy

def empty(*args, dtype=None, **kwargs):
    assert dtype == torch.float16
    return toy.empty(*args, dtype=dtype)

library = torch.library.Library("aten", "IMPL")
library.impl("empty_strided", empty, "PrivateUse1", allow_override=True)
torch.accelerator.get_device_capability = lambda device: {"supported_dtypes": {torch.float16}}
"""


def test_the_command_reports_declared_cases_and_succeeds(tmp_path):
    (tmp_path / "halves.py").write_text(HALVES_ONLY)
    options = ("--module", "halves", "--suite", "runtime", "--jobs", 1, "-k", "copies.conversion")
    process, results = conformance(tmp_path, *options, "--dtype", "float16,float64")
    assert process.returncode == 0, process.stderr
    assert [(result["verdict"], result["message"]) for result in results.values()] == [
        ("pass", "some of it is left out, since toy:0 lacks bool, float32, int32, uint8"),
        ("declared", "toy:0 lacks float64"),
    ]
    assert process.stdout.split()[-3:] == ["1", "0", "100.00%"]
