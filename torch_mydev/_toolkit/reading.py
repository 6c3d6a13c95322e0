"""Whether the toolkit may look at a tensor's values."""

import torch


def can_be_read(tensor: torch.Tensor) -> bool:
    """The host can't wait for values while a graph is being captured."""
    return tensor.is_cpu or not torch.accelerator.current_stream(tensor.device).is_capturing()
