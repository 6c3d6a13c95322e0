"""Sound kernels pass check-driver, and each fault that is planted in one is laid at it."""

import ctypes
import os
import re
import time
from functools import partial

import pytest
import torch
from porting import sound_kernels as sound
from porting.planting import Planted
from porting.sound_kernels import SOUND, formula, reduction, wide

from torch_mydev._tools.porting.driver_check import abi


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return Planted(tmp_path_factory.mktemp("driver"))


def test_sound_kernels_that_the_host_driver_lacks_pass(planted):
    only = ["*/bfloat16", "copy/int16", "gather/uint8", "scatter/int32", "*.Tensor/int8"]
    outcomes = planted.kernels([*only, "sum/int64", "norm_forward/float32"], SOUND)
    assert [outcome[:2] for outcome in outcomes if outcome.verdict != "ok"] == [], outcomes
    assert {outcome.check for outcome in outcomes} == set(SOUND)


def as_dense(x):
    return x.as_strided(x.shape, torch.empty(x.shape).stride())


def writes_one_more(x, output, _):
    output.copy_(x)
    if output.dim() == 1:
        output.as_strided([1], [1], len(output) * output.stride(0)).zero_()


def clears_its_gaps(x, output, _):
    if output.dim() == 1:
        output.as_strided([(len(output) - 1) * output.stride(0) + 1], [1]).zero_()
    output.copy_(x)


def sums_in_half(x, dims, _):
    parts = x.half().flatten().split(16) if x.dim() == 1 else [x.sum(dims, True)]
    return sum(part.sum() for part in parts) if x.dim() == 1 else parts[0]


def truncating_cast(x, output, _):
    is_narrowed = output.dtype == torch.bfloat16
    output.copy_((x.view(torch.int32) & -65536).view(x.dtype) if is_narrowed else x)


def sorts_and_flips(x, values, indices, scalars):
    found = [y.flip(-1) if scalars[0].integer else y for y in x.sort(dim=-1, stable=True)]
    values.copy_(found[0]), indices.copy_(found[1])


def unshifted_softmax(x, scalars):
    total = x.exp().sum(-1, keepdim=True)
    return x - total.log() if scalars[0].integer else x.exp() / total


def rounded_uniform(key, output, scalars):
    output.copy_(sound.uniform(key, wide(output), scalars))


def normal_in_equal_pairs(key, output, scalars):
    sound.normal(key, output, scalars)
    output[1::2] = output[:-1:2].clone()


def reads_after_writing(a, b, output, _):
    output.copy_(a).mul_(b)


def product_of_10_bits(a, b, addend, scalars):
    product = scalars[0].real * a.half().float() @ b.half().float()
    return product if addend is None else product + scalars[1].real * addend


def relu_with_one_grid(x, output, _):
    old = output.flatten()[2**20 :].clone()
    output.copy_(torch.cat([x.relu().flatten()[: 2**20], old]).view(x.shape))


def counts_all_padding(x, output, scalars):
    scalars[6].integer = 1
    sound.avg_pool(x, output, scalars)


# The kernel and dtype, the kernel with its fault, and a part of the report.
FAULTS = {
    "input strides": ("relu/float32", formula(lambda x, _: as_dense(x).relu()), "strides [1, 5]"),
    "past the end": ("copy/int16", writes_one_more, "at byte 0 past the end of output"),
    "gaps": ("copy/uint8", clears_its_gaps, "in a gap of output"),
    "input is changed": ("abs/float32", formula(lambda x, _: x.abs_()), "to its input self"),
    "crash": (
        "relu/float16",
        lambda *_: os.abort(),
        "died in it (Aborted), for self float16 [5, 7]",
    ),
    "NaN is dropped": ("maximum/float32", formula(lambda a, b, _: a.fmax(b)), "and not nan"),
    "index is not checked": ("gather/int32", lambda *_: None, "output[0, 0] is 93"),
    "key is ignored": ("normal/float32", lambda _, *rest: sound.normal(1, *rest), "another key"),
    "sum in half": ("sum/float16", reduction(sums_in_half), "output[0] is"),
    "sum through float64": ("sum/int64", reduction(lambda x, *r: x.double().sum(*r)), "output["),
    "cast truncates": ("cast/float32", truncating_cast, "output bfloat16"),
    "last of equals": (
        "argmax/int32",
        formula(lambda x, _: x.size(-1) - 1 - x.flip(-1).argmax(-1)),
        "output[",
    ),
    "unstable descending": ("sort/float32", sorts_and_flips, "is_descending=1"),
    "softmax overflows": ("softmax_forward/float32", formula(unshifted_softmax), "output["),
    "naive variance": ("norm_forward/float32", partial(sound.norm, is_stable=False), "output["),
    "uniform reaches high": ("uniform/bfloat16", rounded_uniform, "which is out of range"),
    "normal in pairs": ("normal/float32", normal_in_equal_pairs, "1 apart depend on each other"),
    "index of 32 bits": ("gather/int32", partial(sound.gather, narrow=torch.int32), "no error"),
    "lost updates": ("scatter_add/float32", partial(sound.scatter, is_atomic=False), "target["),
    "alpha in float32": (
        "add.Tensor/float64",
        formula(lambda a, b, s: a + torch.tensor(s[0].real).item() * b),
        "alpha=0.3",
    ),
    "remainder of C": ("remainder.Tensor/int32", formula(lambda a, b, _: a.fmod(b)), "output["),
    "in place": ("mul.Tensor/float32", reads_after_writing, "output in place"),
    "product of 10 bits": ("matmul/float32", formula(product_of_10_bits), "a float32 [2, 33, 47]"),
    "expm1 by exp": ("expm1/float32", formula(lambda x, _: x.exp() - 1), "output["),
    "half away from zero": (
        "round/float16",
        formula(lambda x, _: (wide(x).abs() + 0.5).floor().copysign(x)),
        "output[",
    ),
    "negation by subtraction": ("neg/float32", formula(lambda x, _: 0 - x), "and not -0.0"),
    "one grid": ("relu/float32", relu_with_one_grid, "output[1027, "),
    "padding counts": ("avg_pool2d_forward/float32", counts_all_padding, "counts_padding=0"),
    "true is 255": (
        "isnan/float32",
        lambda x, output, _: output.view(torch.uint8).copy_(x.isnan().byte() * 255),
        "is 255, and not True",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_laid_at_its_kernel(planted, fault):
    label, kernel, report = FAULTS[fault]
    ((_, verdict, message),) = planted.kernels([label], {label.split("/")[0]: kernel})
    assert (verdict, message.split(":")[0]) == ("FAILED", label), message
    assert report in message


def changing(change):
    def kernel_launch(host, stream, kernel, operands, count, scalars, scalar_count):
        change(operands[:count], scalars[:scalar_count])
        return host.kernel_launch(stream, kernel, operands, count, scalars, scalar_count)

    return {"kernel_launch": kernel_launch}


def cuts_offsets(operands, _):
    for operand in operands:
        operand.data.offset %= 2**31


def forgets_last_dilation(_, scalars):
    scalars[-1].integer = 1


def shares_one_mask(operands, _):
    if operands[3].dtype:
        operands[3].strides[1] = 0


def keeps_the_arrays():
    """On a busy stream, it launches at the next download, with the arrays as they are by then."""
    pending = []

    def kernel_launch(host, stream, kernel, operands, count, scalars, scalar_count):
        if host.stream_query(stream) == abi.OK:
            return host.kernel_launch(stream, kernel, operands, count, scalars, scalar_count)
        own = [abi.Operand.from_buffer_copy(x) for x in operands[:count]]
        for x in own:
            x.sizes, x.strides = ((ctypes.c_int64 * 8)(*y[: x.ndim]) for y in (x.sizes, x.strides))
        pending.append((stream, kernel, (abi.Operand * count)(*own), count, scalars, scalar_count))
        return abi.OK

    def copy_to_host(host, *arguments):
        while pending:
            host.kernel_launch(*pending.pop())
        return host.copy_to_host(*arguments)

    return {"kernel_launch": kernel_launch, "copy_to_host": copy_to_host}


# The same, for a fault on the way to a kernel of the host driver.
LAUNCH_FAULTS = {
    "borrowed scalars": ("masked_scale/float32", keeps_the_arrays(), "arrays after the call"),
    "offsets of 31 bits": ("masked_scale/float32", changing(cuts_offsets), "past offset"),
    "last dilation": ("convolution/float32", changing(forgets_last_dilation), "dilation=2"),
    "one mask for all heads": ("attention_backward/bfloat16", changing(shares_one_mask), "grad_"),
}


@pytest.mark.parametrize("fault", LAUNCH_FAULTS)
def test_a_planted_fault_in_a_launch_is_laid_at_its_kernel(planted, fault):
    label, slots, report = LAUNCH_FAULTS[fault]
    ((_, verdict, message),) = planted.kernels([label], **slots)
    assert (verdict, message.split(":")[0]) == ("FAILED", label), message
    assert report in message


def test_a_workspace_is_given_dirty_and_guarded(planted):
    def verdict(use):
        kernels = {"abs": lambda x, output, space, _: output.copy_(x.abs() + use(space))}
        return planted.kernels(["abs/int32"], kernels, kernel_workspace=lambda *_: 10)[0]

    assert verdict(lambda space: space.zero_().sum()).verdict == "ok"
    assert verdict(lambda space: space.sum()).verdict == "FAILED"
    overrun = verdict(lambda space: space.as_strided([12], [1]).zero_().sum())
    assert "past the end of the workspace" in overrun.message


def test_a_failure_gives_the_call_and_the_first_wrong_element(planted):
    def wrong_at_one_place(x, output, _):
        output.copy_(x)
        output[2, 3] += 1

    (outcome,) = planted.kernels(["copy/int32"], {"copy": wrong_at_one_place})
    got, expected = re.fullmatch(
        r"copy/int32: output\[2, 3\] is (\S+), and not (\S+) \(1 of 35 elements are wrong\), for "
        r"input int32 \[5, 7\] strides \[7, 1\], output int32 \[5, 7\] strides \[7, 1\]",
        outcome.message,
    ).groups()
    assert int(got) == int(expected) + 1


def test_a_crash_or_a_hang_hides_no_other_kernel(planted):
    kernels = {
        "abs": lambda *_: os.abort(),
        "neg": lambda *_: time.sleep(60),
        "relu": formula(lambda x, _: x.relu()),
    }
    crash, hang, after = planted.kernels(["*/int8"], kernels, timeout=1.5)
    assert crash.message.startswith("abs/int8: kernel_launch: the process died in it")
    assert hang.message.startswith("neg/int8: kernel_launch: it is still not done after 1.5 s")
    assert after[:2] == ("relu", "ok")


def test_what_is_not_checked_is_never_ok(planted):
    kernels = dict.fromkeys(["relu", "exp", "aten::dot", "custom::mine"])
    outcomes = planted.kernels(["*/int32"], kernels, kernel_accepts=lambda *_: 0)
    assert {outcome.verdict for outcome in outcomes} == {"skipped"}
    reasons = {outcome.check: outcome.message for outcome in outcomes}
    assert reasons["relu"] == "int32: not checked, since it declines every case"
    assert "the op's result is float32" in reasons["exp"]
    assert "conformance" in reasons["aten::dot"]
    assert "only the driver's author knows" in reasons["custom::mine"]
