"""Control over what autograd saves. It works on mydev, the CPU and CUDA."""

from torch_mydev.autograd._iterate import iterate, scan
from torch_mydev.autograd._measure import measure_policy
from torch_mydev.autograd._offload import Offload
from torch_mydev.autograd._policies import Cast, Hooks, Quantize, Sparsify
from torch_mydev.autograd._save_policy import save_policy

__all__ = [
    "Cast",
    "Hooks",
    "Offload",
    "Quantize",
    "Sparsify",
    "iterate",
    "measure_policy",
    "save_policy",
    "scan",
]
