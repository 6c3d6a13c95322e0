"""Makes fake tensors, and so torch.compile, predict what the device's kernels do."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def install(device_type: str) -> None:
    # For a device that it does not know, torch predicts CUDA's results of these: a contiguous
    # convolution, and other sizes of what an embedding bag saves. The bridge gives the CPU's.
    aten = torch.ops.aten
    for op in (
        aten.convolution.default,
        aten._convolution.default,
        aten.convolution_backward.default,
        aten._embedding_bag.default,
        aten._embedding_bag_forward_only.default,
    ):
        _predict_as_cpu(op, device_type)
    # A compiler traces torch's Python decomposition of these, which the device's kernel would hide.
    for layer in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu):
        for op in (layer.input, layer.data):
            op.py_impl(torch._C.DispatchKey.AutogradPrivateUse1)(op.decompose)


def _predict_as_cpu(op: torch._ops.OpOverload, device_type: str) -> None:
    table = torch._subclasses.fake_impls.op_implementations_dict
    stock = table.get(op, lambda *args, **kwargs: NotImplemented)

    def predict(mode: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        device = args[0].device
        if device.type != device_type:
            return stock(mode, func, *args, **kwargs)
        with mode:
            results = func(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs)
            return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), results)

    table[op] = predict
