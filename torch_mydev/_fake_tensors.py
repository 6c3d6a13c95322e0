"""Makes fake tensors, and so torch.compile, predict what the device's kernels do."""

from typing import Any

import torch
from torch._subclasses import fake_impls
from torch.utils._pytree import tree_map_only


def register(device_type: str) -> None:
    # torch expects a contiguous result from the convolution of a device that it does not know.
    # The bridge gives the CPU's, which may be channels-last.
    aten = torch.ops.aten
    for op in (
        aten.convolution.default,
        aten._convolution.default,
        aten.convolution_backward.default,
    ):
        _predict_as_cpu(op, device_type)


def _predict_as_cpu(op: torch._ops.OpOverload, device_type: str) -> None:
    stock = fake_impls.op_implementations_dict[op]

    def predict(mode: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        device = args[0].device
        if device.type != device_type:
            return stock(mode, func, *args, **kwargs)
        with mode:
            on_cpu = tree_map_only(torch.Tensor, torch.Tensor.cpu, args)
        results = stock(mode, func, *on_cpu, **kwargs)
        with mode:
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), results)

    fake_impls.op_implementations_dict[op] = predict
