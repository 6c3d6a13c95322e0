"""Finds the first element of an output that is wrong."""

import torch
from torch import Tensor

from torch_mydev._tools.porting.driver_check.kernels.case import Output


def _same(got: Tensor, want: Tensor) -> Tensor:
    return (got == want) | (got.isnan() & want.isnan()) if got.is_floating_point() else got == want


def wrong_element(got: Tensor, output: Output) -> str | None:
    if output.want is None:
        return None
    want = output.want if isinstance(output.want, Tensor) else output.want(got)
    if got.dtype == torch.bool:
        got = got.view(torch.uint8)  # Only 1 is true.
    bound = torch.as_tensor(output.bound).nan_to_num(0, 0, 0)
    is_right = (got.double() - want).abs() <= bound if got.is_floating_point() else got == want
    for allowed in () if is_right.all() else (want, *output.also):
        is_right |= _same(got, allowed.to(got.dtype))
    if output.has_signed_zeros:
        is_right &= (want != 0) | (got.signbit() == want.signbit())
    if is_right.all():
        return None
    wrong = (~is_right).nonzero()
    first = tuple(wrong[0].tolist())
    within = float(bound.expand(got.shape)[first])
    return (
        f"{list(first)} is {got[first].item()}, and not {want[first].item()}"
        + f" within {within:.2g}" * (within > 0)
        + f" ({len(wrong)} of {got.numel()} elements are wrong)"
    )
