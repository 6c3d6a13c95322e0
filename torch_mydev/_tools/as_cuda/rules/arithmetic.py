"""CUDA's kernels: which there are, and how they round and fail."""

from torch_mydev._tools.as_cuda import card
from torch_mydev._tools.as_cuda.rules import (
    arguments,
    asserts,
    determinism,
    half_fft,
    memory,
    missing,
    more_dtypes,
    scratch,
    statistics,
    tf32,
)


def install(device_type: str) -> None:
    """A later rule stands in front of an earlier one."""
    more_dtypes.install()
    half_fft.install()
    if card.gpu:
        tf32.install(card.gpu)
        memory.install(card.gpu)
        statistics.install()
        scratch.install()
        asserts.install()
    determinism.install()
    missing.install()
    arguments.install()
