"""Every ATen overload, called directly. One whose case is skipped is not reached."""

import functools
import re
from typing import Any

import torch

from torch_mydev._kernels.schemas import Op, find
from torch_mydev.conformance._judging.rules import Rules
from torch_mydev.conformance._judging.run import Run
from torch_mydev.conformance._judging.snapshots import Anywhere
from torch_mydev.conformance._judging.trees import tensors_in
from torch_mydev.conformance._suites import Entry
from torch_mydev.conformance._suites.direct import describe, judge_call
from torch_mydev.conformance._suites.overloads import freedoms
from torch_mydev.conformance._suites.overloads.deriving import calls_of

# The entry points of one vendor's library, for which no other backend is ever asked.
_PRIVATE = re.compile(
    "cudnn|miopen|(^|_)mps|mkldnn|nnpack|fbgemm|_cslt|triton|semi_structured|for_cpu|_wrapped_"
    "|_dyn_quant|^_test_|^_foobar"
)
_CPU_KEYS = ("CPU", "SparseCPU", "SparseCsrCPU", "NestedTensorCPU", "QuantizedCPU")
_COMPOSITE_KEYS = (
    "CompositeImplicitAutograd",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
)


def entries() -> dict[str, Entry]:
    names = sorted(torch._C._dispatch_get_all_op_names())
    return {
        name.removeprefix("aten::"): Entry(functools.partial(_check, name))
        for name in names
        if name.startswith("aten::")
        and not _PRIVATE.search(name.removeprefix("aten::"))
        and "Tensor" in str(torch._C._get_schema(*name.partition(".")[::2])).partition("(")[2]
    }


def _check(name: str, run: Run, dtype: None) -> None:
    op = find(name)
    run.why_nothing_compared = "no call of it is known that the CPU takes"
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    if not any(map(has_kernel, _CPU_KEYS + _COMPOSITE_KEYS)):
        run.why_nothing_compared = "the CPU has no kernel to compare with"
    elif reason := freedoms.why_not_portable(op):
        run.why_nothing_compared = reason
    else:
        run.step("cpu")
        for given in run.samples(calls_of(op), describe):
            floats = [tensor.dtype for tensor in tensors_in(given) if tensor.is_floating_point()]
            rules = Rules(
                floats[0] if floats else torch.float32,
                values_are_undefined=freedoms.has_undefined_values(op),
                sums=torch.Tag.pointwise not in op.tags,
            )
            # The kernels behind many do not check their sizes, so the CPU can't tell a valid call.
            is_public = not re.search("^_(?!foreach)|native_|backward", name.removeprefix("aten::"))
            judge_call(run, op, given, rules, functools.partial(_pick, op), may_shrink=is_public)


def _pick(op: Op, results: Any, inputs: list[torch.Tensor]) -> tuple[Any, Any]:
    results, inputs = freedoms.settled(op, results, inputs)
    return Anywhere(results) if freedoms.may_be_on_the_host(op) else results, inputs
