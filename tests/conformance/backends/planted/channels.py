"""Bugs with the channels-last formats."""

import torch.nn.functional as F

from .planting import draw, gradients, intercepts, miscomputes, read


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def is_channels_last(x):
    return x.dim() == 4 and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


@intercepts(
    "pytorch/pytorch/issues/175189",
    "native_batch_norm_backward",
    "native_batch_norm _native_batch_norm_legit F.batch_norm nn.BatchNorm2d",
    lambda d: gradients(
        lambda x, weight: F.batch_norm(x, None, None, weight, training=True),
        channels_last(draw(d, 2, 3, 4, 4)),
        draw(d, 3),
    ),
)
def batch_norm_backward_mixes_formats(run, grad, x, *args):
    """A channels-last input is gathered in contiguous order, and then read as channels-last."""
    return run(grad, read(x.contiguous(), None, x.stride()) if is_channels_last(x) else x, *args)


@miscomputes(
    "pytorch/pytorch/issues/188344",
    "avg_pool2d_backward",
    "F.avg_pool2d nn.AvgPool2d",
    lambda d: gradients(lambda x: F.avg_pool2d(x, 2, 1, 1), channels_last(draw(d, 1, 2, 4, 4))),
)
def avg_pool_backward_forgets_padding(x, padding, right):
    """For a channels-last input, each position looks for its windows without adding the padding."""
    if is_channels_last(x) and any(padding):
        return F.pad(right, (padding[-1], 0, padding[0], 0))[..., : x.shape[2], : x.shape[3]]


@intercepts(
    "pytorch/pytorch/pull/180992",
    "convolution native_batch_norm avg_pool2d _adaptive_avg_pool2d",
    "F.conv2d F.batch_norm native_batch_norm F.avg_pool2d F.adaptive_avg_pool2d nn.Conv2d"
    " nn.BatchNorm2d nn.AvgPool2d nn.AdaptiveAvgPool2d",
    lambda d: F.avg_pool2d(channels_last(draw(d, 2, 6, 4, 4))[:, :3], 2),
)
def sliced_channels_last_read_packed(run, x, *args):
    """An input whose strides are in channels-last order is read as if it had no gaps."""
    if x.dim() == 4 and x.numel() and x.stride(0) > x.stride(2) > x.stride(3) > x.stride(1) > 0:
        x = read(x.movedim(1, -1)).movedim(-1, 1)
    return run(x, *args)


@intercepts(
    "intel/torch-xpu-ops/issues/4693",
    "convolution_backward",
    "F.conv2d nn.Conv2d",
    lambda d: gradients(
        lambda x, weight: F.conv2d(x, weight, padding=1),
        draw(d, 2, 4, 1, 1),
        channels_last(draw(d, 3, 4, 3, 3)),
    ),
)
def conv_weight_gradient_of_one_pixel(run, grad, x, weight, *args):
    """For 1x1 images, the gradient of a channels-last weight is written in contiguous order."""
    grad_x, grad_weight, grad_bias = run(grad, x, weight, *args)
    if grad_weight is not None and is_channels_last(weight) and x.shape[2:] == (1, 1):
        grad_weight = read(grad_weight.contiguous(), None, weight.stride())
    return grad_x, grad_weight, grad_bias
