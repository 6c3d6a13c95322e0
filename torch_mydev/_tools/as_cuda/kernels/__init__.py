"""Ops that only CUDA has, or that it has in another form than the CPU.

A kernel here checks its arguments as CUDA's does, and then computes in a function that
intercept.on_host makes a single launch.
"""

from torch_mydev._tools.as_cuda.kernels import attention, convolution, int4, products, scaled_mm


def install(device_type: str) -> None:
    for part in (attention, convolution, int4, products, scaled_mm):
        part.install()
