"""Ops that save memory or reshape gradients. They work on mydev, the CPU and CUDA."""

from torch_mydev.ops._cdist_softmax import (
    cdist_logsumexp,
    cdist_softmax,
    cdist_softmax_matmul,
    cdist_softmax_topk,
)
from torch_mydev.ops._linear_cross_entropy import linear_cross_entropy
from torch_mydev.ops._split_grad import split_grad_conv2d

__all__ = [
    "cdist_logsumexp",
    "cdist_softmax",
    "cdist_softmax_matmul",
    "cdist_softmax_topk",
    "linear_cross_entropy",
    "split_grad_conv2d",
]
